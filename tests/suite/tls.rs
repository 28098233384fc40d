//! TLS against real servers. Where libpq has an opinion, psql is asked too.

mod files;
mod in_use;
mod process_wide;

use mendpool::{Error, ErrorKind, PgPool};
use testkit::{Certificates, Cluster, eventually};

use crate::connecting::{from_env, psql};
use crate::support::{CREATE_TABLE, config, pool, version};

const ENCRYPTED: &str = "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()";
const RULES: &str = "\
hostssl   all only_tls   samenet scram-sha-256
hostnossl all only_plain samenet scram-sha-256
host      all app        samenet scram-sha-256
host      all trusted    samenet trust
host      all locked     samenet password
hostssl   all certified  samenet cert
";

#[derive(Clone, Copy, Debug)]
enum Outcome {
    Tls,
    Plain,
    /// With these words in the error.
    Refused(&'static str),
}
use Outcome::{Plain, Refused, Tls};

async fn cluster(certificates: &Certificates) -> Cluster {
    let cluster = Cluster::builder()
        .tls(certificates)
        // With TLS 1.2, the server takes client certificates on this curve alone.
        .setting("ssl_ecdh_curve", "secp384r1")
        .setting("password_encryption", "scram-sha-256")
        .hba(RULES)
        .start()
        .await;
    let users = ["only_tls", "only_plain", "app", "trusted", "certified"];
    let users = users.map(|user| format!("CREATE USER {user} SUPERUSER PASSWORD 'pw';"));
    cluster.sql(&(users.concat() + CREATE_TABLE)).await;
    cluster
}

/// The server's certificate is for `localhost`. A later key overrides an earlier one.
fn string(port: u16, keys: &str) -> String {
    format!(
        "host=localhost hostaddr=127.0.0.1 port={port} dbname=postgres user=app password=pw {keys}"
    )
}

async fn is_encrypted(pool: &PgPool) -> Result<bool, Error> {
    Ok(pool.query_one(ENCRYPTED, &[]).await?.get(0))
}

async fn assert_outcome(pool: &PgPool, expected: Outcome, case: &str) {
    match (is_encrypted(pool).await, expected) {
        (Ok(true), Tls) | (Ok(false), Plain) => {}
        (Err(error), Refused(words))
            if error.kind() == ErrorKind::LoginRefused && error.to_string().contains(words) => {}
        (found, _) => panic!("{case}: expected {expected:?}, found {found:?}"),
    }
}

async fn assert_like_psql(cluster: &Cluster, cases: &[(&str, Outcome)]) {
    for &(keys, expected) in cases {
        let string = string(cluster.port(), keys);
        assert_outcome(&pool(&string, config("tls")), expected, keys).await;
        let answer = match expected {
            Tls => Some("t"),
            Plain => Some("f"),
            Refused(_) => None,
        };
        let theirs = psql(cluster, &string, ENCRYPTED).await;
        assert_eq!(theirs.as_deref(), answer, "psql with {keys}");
    }
}

#[tokio::test]
async fn every_sslmode_encrypts_and_verifies_as_in_libpq() {
    let certificates = Certificates::new();
    let cluster = cluster(&certificates).await;
    let ca = format!("sslrootcert={}", certificates.ca().display());
    let wrong_ca = format!("sslrootcert={}", certificates.other_ca().display());
    let cases = [
        ("", Tls),
        ("sslmode=disable", Plain),
        ("sslmode=disable user=only_tls", Refused("pg_hba.conf")),
        ("sslmode=allow", Plain),
        ("sslmode=allow user=only_tls", Tls),
        ("sslmode=prefer", Tls),
        ("sslmode=prefer user=only_plain", Plain),
        ("sslmode=require host=127.0.0.1", Tls),
        ("sslmode=require user=only_plain", Refused("pg_hba.conf")),
        (
            "sslmode=require password=wrong",
            Refused("password authentication failed"),
        ),
        (
            &format!("sslmode=require {wrong_ca}"),
            Refused("UnknownIssuer"),
        ),
        (&format!("sslmode=verify-ca {ca} host=127.0.0.1"), Tls),
        (
            &format!("sslmode=verify-ca {wrong_ca}"),
            Refused("UnknownIssuer"),
        ),
        (&format!("sslmode=verify-full {ca}"), Tls),
        (
            &format!("sslmode=verify-full {ca} host=127.0.0.1"),
            Refused("not valid for name"),
        ),
        (
            &format!("sslmode=verify-full {wrong_ca}"),
            Refused("UnknownIssuer"),
        ),
    ];
    assert_like_psql(&cluster, &cases).await;

    cluster.set("ssl", "off").await;
    let cases = [
        ("sslmode=allow", Plain),
        ("sslmode=prefer", Plain),
        ("sslmode=require", Refused("does not offer TLS")),
        (
            &format!("sslmode=verify-ca {ca}"),
            Refused("does not offer TLS"),
        ),
        (
            &format!("sslmode=verify-full {ca}"),
            Refused("does not offer TLS"),
        ),
        ("channel_binding=require", Refused("channel binding")),
    ];
    assert_like_psql(&cluster, &cases).await;
}

/// Here psql goes on in plain text.
#[tokio::test]
async fn prefer_sends_nothing_in_the_clear_to_a_server_that_fails_a_check() {
    let certificates = Certificates::new();
    let cluster = cluster(&certificates).await;
    cluster.set("ssl_max_protocol_version", "TLSv1.2").await;
    let wrong_ca = format!("sslrootcert={}", certificates.other_ca().display());
    for (keys, cause) in [
        (&*wrong_ca, "UnknownIssuer"),
        ("ssl_min_protocol_version=TLSv1.3", "ProtocolVersion"),
    ] {
        let pool = pool(&string(cluster.port(), keys), config("tls"));
        assert_outcome(&pool, Refused(cause), keys).await;
    }
}

#[tokio::test]
async fn channel_binding_and_protocol_versions_are_honoured() {
    let cluster = cluster(&Certificates::new()).await;
    let cases = [
        ("sslmode=require channel_binding=require", Tls),
        (
            "sslmode=require channel_binding=require ssl_max_protocol_version=TLSv1.2",
            Tls,
        ),
        ("sslmode=require channel_binding=disable", Tls),
        (
            "sslmode=require channel_binding=require user=trusted",
            Refused("channel binding"),
        ),
        (
            "channel_binding=require user=only_plain",
            Refused("channel binding"),
        ),
    ];
    assert_like_psql(&cluster, &cases).await;

    cluster.set("ssl_max_protocol_version", "TLSv1.2").await;
    let too_old = (
        "sslmode=require ssl_min_protocol_version=TLSv1.3",
        Refused("ProtocolVersion"),
    );
    assert_like_psql(&cluster, &[("sslmode=require", Tls), too_old]).await;
}

#[tokio::test]
async fn direct_negotiation_works_from_17_and_says_so_before() {
    let cluster = cluster(&Certificates::new()).await;
    let version = version(&cluster).await;
    let keys = "sslmode=require sslnegotiation=direct channel_binding=require";
    let logs = testkit::Logs::of("direct");
    let pool = pool(&string(cluster.port(), keys), config("direct").min_idle(1));
    if version >= 17 {
        assert_outcome(&pool, Tls, keys).await;
    } else {
        let says_so = || async { logs.all().concat().contains("needs PostgreSQL 17") };
        eventually("a warning names the cause", says_so).await;
    }
}

#[tokio::test]
async fn the_systems_roots_and_the_default_root_file_are_used() {
    let certificates = Certificates::new();
    let cluster = cluster(&certificates).await;
    let (ca, wrong_ca) = (certificates.ca(), certificates.other_ca());
    let home = tempfile::tempdir().unwrap();
    std::fs::create_dir(home.path().join(".postgresql")).unwrap();
    std::fs::copy(&wrong_ca, home.path().join(".postgresql/root.crt")).unwrap();
    for (keys, variable, path, expected) in [
        ("sslrootcert=system", "SSL_CERT_FILE", &*ca, "only_tls|"),
        ("sslmode=verify-full", "SSL_CERT_FILE", &ca, "only_tls|"),
        (
            "sslrootcert=system",
            "SSL_CERT_FILE",
            &wrong_ca,
            "UnknownIssuer",
        ),
        (
            "sslrootcert=system host=127.0.0.1",
            "SSL_CERT_FILE",
            &ca,
            "not valid for name",
        ),
        ("sslmode=verify-full", "PGSSLROOTCERT", &ca, "only_tls|"),
        ("sslmode=require", "HOME", home.path(), "UnknownIssuer"),
    ] {
        let url = string(cluster.port(), &format!("user=only_tls {keys}"));
        let found = from_env(&[("DATABASE_URL", &url), (variable, path.to_str().unwrap())]).await;
        assert!(found.contains(expected), "{keys}: {found}");
    }
}

#[tokio::test]
async fn a_client_certificate_is_accepted_or_rejected_and_can_be_replaced_in_place() {
    let (certificates, strangers) = (Certificates::new(), Certificates::new());
    let cluster = cluster(&certificates).await;
    let keys = |files: &testkit::Identity| {
        let (cert, key) = (files.cert.display(), files.key.display());
        format!("user=certified sslmode=require sslcert={cert} sslkey={key}")
    };
    let (good, misnamed) = (
        certificates.client("certified"),
        certificates.client("someone"),
    );
    let foreign = keys(&strangers.client("certified"));
    let cases = [
        (&*keys(&good), Tls),
        (&(keys(&good) + " ssl_max_protocol_version=TLSv1.2"), Tls),
        (
            &keys(&misnamed),
            Refused("certificate authentication failed"),
        ),
        (&foreign, Refused("alert")),
        (
            &format!("{foreign} ssl_max_protocol_version=TLSv1.2"),
            Refused("alert"),
        ),
        (
            &format!("{foreign} user=app sslmode=prefer"),
            Refused("alert"),
        ),
        (
            "user=certified sslmode=require",
            Refused("valid client certificate"),
        ),
    ];
    assert_like_psql(&cluster, &cases).await;

    let pool = pool(
        &string(cluster.port(), &keys(&misnamed)),
        config("rotated_cert"),
    );
    assert_outcome(
        &pool,
        Refused("certificate authentication failed"),
        "before",
    )
    .await;
    std::fs::copy(&good.cert, &misnamed.cert).unwrap();
    std::fs::copy(&good.key, &misnamed.key).unwrap();
    assert_outcome(&pool, Tls, "after").await;
}

/// The server checks the password first, and then refuses the role with the code of `pg_hba.conf`.
#[tokio::test]
async fn a_password_that_went_over_tls_is_not_sent_again_in_the_clear() {
    let certificates = Certificates::new();
    let cluster = cluster(&certificates).await;
    cluster.sql("CREATE ROLE locked PASSWORD 'pw'").await;
    cluster.set("log_connections", "on").await;
    let pool = pool(&string(cluster.port(), "user=locked"), config("no_clear"));
    assert_outcome(&pool, Refused("not permitted to log in"), "locked").await;
    let log = cluster.log();
    let logins = || {
        log.lines()
            .filter(|line| line.contains("authorized: user=locked"))
    };
    assert!(logins().count() > 0, "{log}");
    assert!(logins().all(|line| line.contains("SSL enabled")), "{log}");
}
