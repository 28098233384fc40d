//! An app whose rustls has `aws_lc_rs`, beside mendpool's built-in provider or `rustls-no-provider`.

use std::process::Command;

use mendpool::{Error, ErrorKind, PgPool, PoolConfig};
use rustls::crypto::CryptoProvider;
use rustls::{ClientConfig, RootCertStore};
use testkit::{Certificates, Cluster};

async fn is_encrypted(pool: &PgPool) -> Result<bool, Error> {
    let sql = "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()";
    Ok(pool.query_one(sql, &[]).await?.get(0))
}

/// One test, because a process's provider cannot be taken back.
#[tokio::test]
async fn the_apps_own_rustls_works_and_the_pool_shares_its_provider() {
    let certificates = Certificates::new();
    let cluster = Cluster::builder()
        .tls(&certificates)
        .setting("password_encryption", "scram-sha-256")
        // With TLS 1.2, the server takes client certificates on this curve alone.
        .setting("ssl_ecdh_curve", "secp384r1")
        .hba("host all app samenet scram-sha-256\nhostssl all certified samenet cert")
        .start()
        .await;
    cluster
        .sql("CREATE USER app PASSWORD 'pw'; CREATE USER certified")
        .await;
    let pool = |keys: &str| {
        let port = cluster.port();
        let server = format!("host=localhost hostaddr=127.0.0.1 port={port} dbname=postgres");
        let string = format!("{server} user=app password=pw {keys}");
        PgPool::new(&string, PoolConfig::default())
    };
    let verify = format!(
        "sslmode=verify-full sslrootcert={}",
        certificates.ca().display()
    );

    if cfg!(feature = "built-in") {
        assert!(is_encrypted(&pool(&verify).unwrap()).await.unwrap());
    } else {
        for keys in ["sslmode=require", &verify] {
            let error = pool(keys).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Config);
            assert!(error.to_string().contains("install_default"), "{error}");
        }
        let plain = pool("sslmode=disable").unwrap();
        assert!(!is_encrypted(&plain).await.unwrap());
        let early = pool("sslmode=prefer").unwrap();
        let error = is_encrypted(&early).await.unwrap_err();
        assert!(error.to_string().contains("install_default"), "{error}");
    }
    assert!(CryptoProvider::get_default().is_none());

    // This panics if `ring` is compiled in too. Otherwise it installs `aws_lc_rs`.
    #[allow(deprecated, reason = "apps and their HTTP clients still call it")]
    let _apps_own = ClientConfig::builder()
        .with_root_certificates(RootCertStore::empty())
        .with_no_client_auth();

    let client = certificates.client("certified");
    let (cert, key) = (client.cert.display(), client.key.display());
    for keys in [
        "sslmode=prefer".to_owned(),
        format!("{verify} channel_binding=require"),
        format!("{verify} channel_binding=require ssl_max_protocol_version=TLSv1.2"),
        format!("{verify} user=certified sslcert={cert} sslkey={key}"),
    ] {
        assert!(is_encrypted(&pool(&keys).unwrap()).await.expect(&keys));
    }
    let wrong_ca = format!("{verify} sslrootcert={}", certificates.other_ca().display());
    let error = is_encrypted(&pool(&wrong_ca).unwrap()).await.unwrap_err();
    assert!(error.to_string().contains("UnknownIssuer"), "{error}");
}

/// Which of its own providers rustls has in a build of mendpool.
fn providers(features: &str, target: &str) -> Vec<&'static str> {
    let output = Command::new(env!("CARGO"))
        .args("tree --locked -p mendpool --edges no-dev --prefix none".split(' '))
        .args(["--format", "{p} {f}", "--target", target])
        .args(["--no-default-features", "--features", features])
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    let tree = String::from_utf8(output.stdout).unwrap();
    let rustls = tree.lines().find(|line| line.starts_with("rustls "));
    let is_on = |name: &&str| rustls.unwrap().split([' ', ',']).any(|word| word == *name);
    ["ring", "aws_lc_rs"].into_iter().filter(is_on).collect()
}

/// So an app that has either of them keeps just that one.
#[test]
fn mendpool_turns_on_no_provider_of_rustls_where_it_has_its_own() {
    let (default, bare) = (
        "default,diesel,serde",
        "rustls-no-provider,prometheus,serde",
    );
    for target in ["x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"] {
        assert_eq!(providers(default, target), [""; 0]);
        assert_eq!(providers(bare, target), [""; 0]);
    }
    let other = "riscv64gc-unknown-linux-gnu";
    assert_eq!(providers(default, other), ["aws_lc_rs"]);
    assert_eq!(providers(bare, other), [""; 0]);
}
