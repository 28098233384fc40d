//! What a whole process shares: rustls's provider, and the home directory.

use std::fs;

use mendpool::tokio_postgres::NoTls;
use mendpool::{ErrorKind, Pool, Postgres};
use rustls::CipherSuite;
use testkit::Certificates;

use super::in_use::connector_trusting;
use super::{Plain, Refused, Tls, assert_outcome, cluster, string};
use crate::process::Process;
use crate::support::{config, pool};

#[tokio::test]
async fn an_installed_provider_is_used_instead_of_the_built_in_one() {
    let Some(string) = Process::argument() else {
        let cluster = cluster(&Certificates::new()).await;
        let test = "tls::process_wide::an_installed_provider_is_used_instead_of_the_built_in_one";
        let string = string(cluster.port(), "sslmode=require channel_binding=require");
        return Process::start(test, &string).assert_passes().await;
    };
    let cipher = async || -> String {
        let sql = "SELECT cipher FROM pg_stat_ssl WHERE pid = pg_backend_pid()";
        let row = pool(&string, config("provider")).query_one(sql, &[]).await;
        row.unwrap().get(0)
    };
    assert!(cipher().await.contains("AES"));

    #[allow(deprecated, reason = "any provider but the built-in one will do")]
    let mut provider = rustls::crypto::ring::default_provider();
    let suites = &mut provider.cipher_suites;
    suites.retain(|suite| suite.suite() == CipherSuite::TLS13_CHACHA20_POLY1305_SHA256);
    // This fails if the pool has installed one.
    provider.install_default().unwrap();
    assert!(cipher().await.contains("CHACHA20"));
}

#[tokio::test]
async fn a_broken_default_file_stops_the_built_in_connector_alone() {
    let Some(argument) = Process::argument() else {
        let certificates = Certificates::new();
        let cluster = cluster(&certificates).await;
        let home = tempfile::tempdir().unwrap();
        fs::create_dir(home.path().join(".postgresql")).unwrap();
        fs::write(home.path().join(".postgresql/root.crt"), "broken").unwrap();
        let test = "tls::process_wide::a_broken_default_file_stops_the_built_in_connector_alone";
        let home_variable = format!("HOME={}", home.path().display());
        let argument = format!("{} {}", cluster.port(), certificates.ca().display());
        let process = Process::start_under(&[&home_variable], test, &argument);
        return process.assert_passes().await;
    };
    let (port, ca) = argument.split_once(' ').unwrap();
    let postgres = |keys| Postgres::new(&string(port.parse().unwrap(), keys));
    let (prefer, require) = (
        || postgres("").unwrap(),
        || postgres("sslmode=require").unwrap(),
    );
    let broken = "root.crt) is not a file of PEM certificates";
    for (postgres, expected) in [
        (require().tls(connector_trusting(ca.into())), Tls),
        (prefer().tls(NoTls), Plain),
        (require(), Refused(broken)),
        (prefer(), Refused(broken)),
    ] {
        let pool = Pool::with_backend(postgres, config("broken_home")).unwrap();
        assert_outcome(&pool, expected, "a broken root.crt").await;
    }
    let error = postgres("sslmode=verify-full").unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Config);
    assert!(error.to_string().contains(broken), "{error}");
}
