//! Which of libpq's variables apply to which constructor.

use testkit::{Certificates, Cluster, PgBouncer};

use super::{DRIVER_STRING, QUERY, STRING, from_env, psql_with};

const ENCRYPTED: &str = "SELECT ssl::text FROM pg_stat_ssl WHERE pid = pg_backend_pid()";

type Variables<'a> = &'a [(&'a str, &'a str)];

fn string(cluster: &Cluster, keys: &str) -> String {
    let port = cluster.port();
    format!("host=localhost hostaddr=127.0.0.1 port={port} user=postgres dbname=postgres {keys}")
}

async fn ours(source: &str, string: &str, sql: &str, variables: Variables<'_>) -> String {
    from_env(&[&[(source, string), (QUERY, sql)], variables].concat()).await
}

/// `Err` has words of our error, where psql fails too.
async fn assert_like_psql(cluster: &Cluster, cases: &[(&str, Variables<'_>, Result<&str, &str>)]) {
    for &(keys, variables, expected) in cases {
        let string = string(cluster, keys);
        for source in [STRING, DRIVER_STRING] {
            let found = ours(source, &string, ENCRYPTED, variables).await;
            let is_right = expected.map_or_else(|words| found.contains(words), |it| found == it);
            assert!(is_right, "{source} {keys} {variables:?}: {found}");
        }
        let theirs = psql_with(cluster, &string, ENCRYPTED, variables).await;
        assert_eq!(theirs.as_deref(), expected.ok(), "psql: {variables:?}");
    }
}

#[tokio::test]
async fn a_demand_for_security_is_honoured_where_the_string_is_silent() {
    let certificates = Certificates::new();
    let cluster = Cluster::builder()
        .tls(&certificates)
        // With TLS 1.2, the server takes client certificates on this curve alone.
        .setting("ssl_ecdh_curve", "secp384r1")
        .hba("hostssl all certified samenet cert\nhost all all samenet trust")
        .start()
        .await;
    cluster.sql("CREATE USER certified").await;
    cluster.set("ssl_max_protocol_version", "TLSv1.2").await;
    let client = certificates.client("certified");
    let paths = [
        certificates.ca(),
        certificates.other_ca(),
        client.cert,
        client.key,
    ];
    let [ca, wrong_ca, cert, key] = paths.each_ref().map(|path| path.to_str().unwrap());
    let (verify, require) = (("PGSSLMODE", "verify-full"), "sslmode=require");
    #[rustfmt::skip]
    assert_like_psql(&cluster, &[
        ("", &[verify, ("PGSSLROOTCERT", ca)], Ok("true")),
        ("", &[verify, ("PGSSLROOTCERT", wrong_ca)], Err("UnknownIssuer")),
        (require, &[("PGSSLROOTCERT", wrong_ca)], Err("UnknownIssuer")),
        (require, &[("PGSSLMINPROTOCOLVERSION", "TLSv1.3")], Err("ProtocolVersion")),
        ("user=certified", &[("PGSSLCERT", cert), ("PGSSLKEY", key)], Ok("true")),
        ("", &[("PGCHANNELBINDING", "require")], Err("channel binding")),
        ("", &[("PGGSSENCMODE", "require")], Err("PGGSSENCMODE")),
        ("", &[("PGSSLMODE", "verify_full")], Err("PGSSLMODE")),
        (require, &[verify], Ok("true")),
        ("sslmode=disable", &[verify, ("PGREQUIRESSL", "1")], Ok("false")),
        ("channel_binding=disable", &[("PGCHANNELBINDING", "require")], Ok("true")),
    ]).await;
    for name in ["PGSSLCRL", "PGSSLCRLDIR", "PGREQUIREAUTH", "PGREQUIREPEER"] {
        let found = ours(STRING, &string(&cluster, ""), ENCRYPTED, &[(name, "x")]).await;
        assert!(found.contains(name), "{name}: {found}");
    }

    cluster.set("ssl", "off").await;
    #[rustfmt::skip]
    assert_like_psql(&cluster, &[
        ("", &[verify, ("PGSSLROOTCERT", ca)], Err("does not offer TLS")),
        ("", &[("PGSSLMODE", "require")], Err("does not offer TLS")),
        ("", &[("PGREQUIRESSL", "1")], Err("does not offer TLS")),
    ]).await;
}

#[tokio::test]
async fn no_variable_weakens_or_redirects_a_string() {
    let certificates = Certificates::new();
    let cluster = Cluster::builder()
        .with_templates()
        .tls(&certificates)
        .start()
        .await;
    let string = format!("host=127.0.0.1 port={} user=postgres", cluster.port());
    let sql = "SELECT concat_ws('|', version, current_database(), current_schema) \
        FROM pg_stat_ssl WHERE pid = pg_backend_pid()";
    let variables = [
        ("PGSSLMODE", "disable"),
        ("PGSSLMAXPROTOCOLVERSION", "TLSv1.2"),
        ("PGHOSTADDR", "nowhere"),
        ("PGDATABASE", "template1"),
        ("PGSERVICE", "other"),
        ("PGOPTIONS", "-csearch_path=pg_catalog"),
    ];
    let found = ours(STRING, &string, sql, &variables).await;
    assert_eq!(found, "TLSv1.3|postgres|public");

    let wrong_ca = certificates.other_ca();
    let variables = [("PGSSLROOTCERT", wrong_ca.to_str().unwrap())];
    let found = ours(STRING, &string, ENCRYPTED, &variables).await;
    assert!(found.contains("UnknownIssuer"), "{found}");
}

#[tokio::test]
async fn from_env_takes_the_variables_that_change_results() {
    let cluster = Cluster::start().await;
    let sql = "SELECT concat_ws('|', '2020-02-01 00:00Z'::timestamptz, current_setting('geqo'))";
    let url = string(&cluster, "");
    let tokyo = ("PGTZ", "Asia/Tokyo");
    for variables in [
        &[tokyo, ("PGDATESTYLE", "SQL, DMY"), ("PGGEQO", "off")][..],
        &[tokyo, ("PGOPTIONS", "-c timezone=UTC -c geqo=off")],
        &[("PGTZ", "Default")],
    ] {
        let theirs = psql_with(&cluster, &url, sql, variables).await.unwrap();
        assert_eq!(ours("DATABASE_URL", &url, sql, variables).await, theirs);
    }
    // PgBouncer 1.18 takes these two, but no `options`.
    let bouncer = PgBouncer::start(&cluster, "").await;
    let variables = [tokyo, ("PGDATESTYLE", "SQL, DMY")];
    let found = ours("DATABASE_URL", &bouncer.url(), sql, &variables).await;
    assert_eq!(found, "01/02/2020 09:00:00 JST|on");
}

#[tokio::test]
async fn what_an_env_file_leaves_around_a_value_is_dropped() {
    let cluster = Cluster::builder().with_templates().start().await;
    let port = cluster.port().to_string();
    for end in ["\r", " ", " \r\n"] {
        let variables = [
            ("DATABASE_URL", ""),
            ("PGHOST", "127.0.0.1"),
            ("PGPORT", &port),
            ("PGUSER", "postgres"),
            ("PGDATABASE", "template1"),
            ("PGAPPNAME", "x"),
            ("PGSSLMODE", "prefer"),
            ("PGCHANNELBINDING", ""),
        ];
        let variables = variables.map(|(name, value)| (name, format!("{value}{end}")));
        let variables = variables.each_ref().map(|(name, value)| (*name, &**value));
        let found = from_env(&variables).await;
        assert_eq!(found, "postgres|template1|127.0.0.1|x|public", "{end:?}");
    }
}
