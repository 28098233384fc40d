//! Certificate files as editors and OpenSSL write them.

use std::fs;
use std::path::Path;

use testkit::Certificates;
use tokio::process::Command;

use super::{Refused, Tls, assert_like_psql, assert_outcome, cluster, string};
use crate::support::{config, pool};

/// A `TRUSTED CERTIFICATE`.
async fn with_trust(cert: &Path, options: &str) -> String {
    let mut command = Command::new(testkit::program("openssl"));
    command.args(["x509", "-trustout", "-in"]).arg(cert);
    let output = command.args(options.split_whitespace()).output();
    let output = output.await.expect("run openssl");
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[tokio::test]
async fn a_root_file_is_read_as_psql_reads_it() {
    let certificates = Certificates::new();
    let cluster = cluster(&certificates).await;
    let ca = certificates.ca();
    let [right, other] = [&ca, &certificates.other_ca()].map(|it| fs::read_to_string(it).unwrap());
    let joined = format!("\u{feff}{other}\u{feff}{right}");
    let mut cases = vec![(joined.replace('\n', "\r\n"), Tls), (joined, Tls)];
    for (options, expected) in [
        ("", Tls),
        ("-addtrust serverAuth -setalias ours", Tls),
        ("-addtrust anyExtendedKeyUsage", Tls),
        ("-addreject clientAuth", Tls),
        ("-addtrust emailProtection", Refused("UnknownIssuer")),
        ("-addreject serverAuth", Refused("UnknownIssuer")),
        (
            "-addtrust serverAuth -addreject anyExtendedKeyUsage",
            Refused("UnknownIssuer"),
        ),
    ] {
        cases.push((other.clone() + &with_trust(&ca, options).await, expected));
    }
    cases.push((with_trust(&ca, "-addtrust serverAuth").await, Tls));
    cases.push((right.replace("CERTIFICATE", "X509 CERTIFICATE"), Tls));
    let folder = tempfile::tempdir().unwrap();
    for (number, (text, expected)) in cases.into_iter().enumerate() {
        let path = folder.path().join(number.to_string());
        fs::write(&path, text).unwrap();
        let keys = format!("sslmode=verify-full sslrootcert={}", path.display());
        assert_like_psql(&cluster, &[(&keys, expected)]).await;
    }
}

#[tokio::test]
async fn a_client_certificate_that_is_absent_is_not_sent_until_it_appears() {
    let certificates = Certificates::new();
    let cluster = cluster(&certificates).await;
    let folder = tempfile::tempdir().unwrap();
    let [cert, key] = ["cert", "key"].map(|name| folder.path().join(name));
    let only_cert = format!("sslmode=require sslcert={}", cert.display());
    let only_key = format!("sslmode=require sslkey={}", key.display());
    let both = format!("{only_cert} {only_key}");
    let certified = format!("{both} user=certified");
    let no_certificate = Refused("valid client certificate");
    let cases = [
        (&*only_cert, Tls),
        (&only_key, Tls),
        (&both, Tls),
        (&certified, no_certificate),
    ];
    assert_like_psql(&cluster, &cases).await;

    let pool = pool(&string(cluster.port(), &certified), config("late_cert"));
    assert_outcome(&pool, no_certificate, "before").await;
    let client = certificates.client("certified");
    fs::write(
        &cert,
        with_trust(&client.cert, "-addtrust clientAuth").await,
    )
    .unwrap();
    fs::copy(&client.key, &key).unwrap();
    assert_outcome(&pool, Tls, "after").await;
    assert_like_psql(&cluster, &[(&certified, Tls)]).await;
}
