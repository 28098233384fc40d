//! A connector of the user's, and cancelling and failing over above TLS.

use std::sync::Arc;

use mendpool::tokio_postgres::NoTls;
use mendpool::tokio_postgres::error::SqlState;
use mendpool::{Pool, Postgres};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use testkit::{Certificates, Proxy, Shutdown, eventually};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::{Plain, Refused, Tls, assert_outcome, cluster, string};
use crate::sessions::{SLEEP, sleeps};
use crate::support::{Writers, config, pool, warm};

pub fn connector_trusting(ca: std::path::PathBuf) -> MakeRustlsConnect {
    let mut roots = rustls::RootCertStore::empty();
    roots
        .add(CertificateDer::from_pem_file(ca).unwrap())
        .unwrap();
    #[allow(deprecated, reason = "the provider that the crate builds with")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let builder = rustls::ClientConfig::builder_with_provider(provider);
    let builder = builder.with_safe_default_protocol_versions().unwrap();
    MakeRustlsConnect::new(builder.with_root_certificates(roots).with_no_client_auth())
}

#[tokio::test]
async fn a_connector_of_the_users_does_the_verifying_and_drops_no_setting() {
    let certificates = Certificates::new();
    let cluster = cluster(&certificates).await;
    let postgres = |keys| Postgres::new(&string(cluster.port(), keys)).unwrap();
    let trusting = connector_trusting(certificates.ca());
    let doubting = connector_trusting(certificates.other_ca());
    let verify = format!(
        "sslmode=verify-full sslrootcert={}",
        certificates.ca().display()
    );
    let cases = [
        (
            postgres("sslmode=require channel_binding=require").tls(trusting.clone()),
            Tls,
        ),
        (postgres("sslmode=disable").tls(trusting.clone()), Plain),
        (
            postgres("sslmode=require host=127.0.0.1").tls(trusting.clone()),
            Refused("not valid for name"),
        ),
        (
            postgres("sslmode=require").tls(doubting),
            Refused("UnknownIssuer"),
        ),
        (
            postgres(&verify).tls(trusting),
            Refused("custom TLS connector"),
        ),
        (postgres("sslmode=prefer").tls(NoTls), Plain),
        (
            postgres("sslmode=require").tls(NoTls),
            Refused("no TLS connector"),
        ),
    ];
    for (index, (postgres, expected)) in cases.into_iter().enumerate() {
        let pool = Pool::with_backend(postgres, config("own_tls")).unwrap();
        assert_outcome(&pool, expected, &format!("case {index}")).await;
    }
}

#[tokio::test]
async fn a_cancel_request_is_encrypted_too() {
    const PLAIN_REQUEST_BYTES: usize = 16;
    let certificates = Certificates::new();
    let cluster = cluster(&certificates).await;
    let proxy = Proxy::start(cluster.addr()).await;
    let postgres = || Postgres::new(&string(proxy.port(), "sslmode=prefer")).unwrap();
    for postgres in [
        postgres(),
        postgres().tls(connector_trusting(certificates.ca())),
    ] {
        let pool = Pool::with_backend(postgres, config("tls_cancel")).unwrap();
        let client = pool.get().await.unwrap();
        let (slept, ()) = tokio::join!(client.batch_execute(SLEEP), async {
            sleeps(&cluster, 1).await;
            let before = proxy.bytes_to_server();
            client.cancel_handle().cancel().await.unwrap();
            assert!(proxy.bytes_to_server() - before > 10 * PLAIN_REQUEST_BYTES);
        });
        assert_eq!(slept.unwrap_err().code(), Some(&SqlState::QUERY_CANCELED));
    }
}

#[tokio::test]
async fn a_failover_resets_the_pool_above_tls() {
    let certificates = Certificates::new();
    let primary = cluster(&certificates).await;
    let standby = primary.sync_standby().await;
    let proxy = Proxy::start(primary.addr()).await;
    let ca = certificates.ca();
    let keys = format!(
        "sslmode=verify-full sslrootcert={} channel_binding=require",
        ca.display()
    );
    let pool = pool(&string(proxy.port(), &keys), config("tls_failover"));
    warm(&pool, 8).await;
    let writers = Writers::start(&pool).await;

    primary.stop(Shutdown::Immediate).await;
    proxy.point_to(standby.addr());
    standby.promote().await;
    writers.progress().await;

    let outcomes = writers.finish().await;
    assert!(outcomes.errors.len() <= 8, "{:#?}", outcomes.errors);
    assert_eq!(pool.status().resets, 1);
    assert_outcome(&pool, Tls, "after the failover").await;
    let stored: Vec<i64> = standby
        .value("SELECT array_agg(n ORDER BY n) FROM numbers")
        .await;
    assert!(
        outcomes
            .acknowledged
            .iter()
            .all(|n| stored.binary_search(n).is_ok())
    );

    // No socket closes here: only reading the decrypted stream can tell.
    standby.set("default_transaction_read_only", "on").await;
    let client = pool.get().await.unwrap();
    client
        .batch_execute("DELETE FROM numbers")
        .await
        .unwrap_err();
    drop(client);
    eventually("the pool resets", || async { pool.status().resets == 2 }).await;
}
