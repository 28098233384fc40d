use std::time::Duration;

use tokio_postgres::config::ChannelBinding;

use super::{assert_no_secret, parse, summary};
use crate::postgres::connect::settings::{Host, RootCert, SslMode, TARGETS};

#[test]
fn what_surrounds_a_pasted_string_is_ignored() {
    for text in [
        " \tpostgres://u:p@h/d\r\n",
        "\u{feff}postgresql://u:p@h/d\u{a0}",
        "postgresql+asyncpg://u:p@h/d",
        "POSTGRES://u:p@h/d?supa=base-pooler.x&",
        "\"postgres://u:p@h/d\"",
        "psql 'postgres://u:p@h/d'\n",
        "DATABASE_URL=postgres://u:p@h/d",
        "export POSTGRES_URL=\"postgres://u:p@h/d\"",
        "psql \"host=h user=u password='p' dbname=d\"",
        "host = h\r\nuser=u\tpassword=p dbname=x dbname=d",
    ] {
        assert_eq!(summary(&parse(text)), "u|p|h:5432|d", "{text}");
    }
}

#[test]
fn parts_mean_what_they_mean_in_libpq() {
    for (text, expected) in [
        (
            "postgres://db.example/app?user=me@corp.example",
            "me@corp.example||db.example:5432|app",
        ),
        ("postgres://u%40x:p%2F%25+@h/d%20b", "u@x|p/%+|h:5432|d b"),
        ("postgres://u:a:b#c?d e@h", "u|a:b#c?d e|h:5432|"),
        (
            "postgres://[::1]:1,b,[fe80::1%25lo]/d",
            "||[::1]:1,b:5432,[fe80::1%lo]:5432|d",
        ),
        (
            "postgres://u:p@h:1/d?user=v&password=q&dbname=e&host=i&port=2",
            "v|q|i:2|e",
        ),
        ("host=a,::1 port=7", "||a:7,[::1]:7|"),
        ("hostaddr=127.0.0.1 port=''", "||127.0.0.1:5432|"),
        (
            r"host=h password='it\'s \\ x' user=a\ b",
            r"a b|it's \ x|h:5432|",
        ),
        ("host=h password=a;b=c://d", "|a;b=c://d|h:5432|"),
    ] {
        assert_eq!(summary(&parse(text)), expected, "{text}");
    }
    let expected = Host::Tcp {
        name: "h".into(),
        address: Some([127, 0, 0, 1].into()),
        port: 5432,
    };
    assert_eq!(parse("host=h hostaddr=127.0.0.1").hosts, [expected]);
}

#[cfg(unix)]
#[test]
fn a_directory_is_a_unix_socket() {
    for text in [
        "postgres://app@localhost/db?host=/run/pg&port=6543",
        "postgres://app@%2Frun%2Fpg:6543/db",
        "host=/run/pg/ port=6543 user=app dbname=db",
    ] {
        assert_eq!(summary(&parse(text)), "app||/run/pg/.s.PGSQL.6543|db");
    }
    assert!(matches!(parse("postgres:///db").hosts[..], [Host::Unix(_)]));
}

#[test]
fn tls_keys_are_honoured() {
    let settings = parse("postgres://h?sslmode=require&channel_binding=require");
    assert_eq!(settings.tls.mode, SslMode::Require);
    assert_eq!(
        settings.login.get_channel_binding(),
        ChannelBinding::Require
    );
    let tls = parse("postgres://h?sslmode=verify-full&sslrootcert=ca.pem").tls;
    assert_eq!(tls.mode, SslMode::VerifyFull);
    assert!(tls.root_cert == Some(RootCert::File("ca.pem".into())));
    let tls = parse("ssl_min_protocol_version=TLSv1.3 sslsni=0 sslcertmode=disable").tls;
    assert!(tls.tls13 && !tls.tls12 && !tls.sni && !tls.send_cert);
    for (text, mode) in [
        ("host=h", SslMode::Prefer),
        ("sslrootcert=system", SslMode::VerifyFull),
        ("requiressl=1", SslMode::Require),
        ("postgres://h?ssl=true", SslMode::Require),
        ("postgres://h?sslmode=verify-ca&ssl=true", SslMode::VerifyCa),
    ] {
        assert_eq!(parse(text).tls.mode, mode, "{text}");
    }
}

#[test]
fn times_have_the_units_of_libpq() {
    let seconds = |number| Some(Duration::from_secs(number));
    let tcp = parse("host=h").tcp;
    assert_eq!(
        (tcp.keepalive, tcp.idle, tcp.interval),
        (true, seconds(6), seconds(3))
    );
    assert_eq!((tcp.probes, tcp.user_timeout), (Some(3), seconds(15)));
    let tcp = parse("postgres://h?keepalives_count=5").tcp;
    assert_eq!((tcp.probes, tcp.user_timeout), (Some(5), seconds(21)));
    let tcp = parse("keepalives=0 keepalives_idle=0 tcp_user_timeout=2000").tcp;
    assert_eq!(
        (tcp.keepalive, tcp.idle, tcp.user_timeout),
        (false, None, seconds(2))
    );
    assert_eq!(parse("tcp_user_timeout=0").tcp.user_timeout, None);
    assert_eq!(parse("connect_timeout=4").connect_timeout, seconds(4));
    assert_eq!(parse("connect_timeout=-1").connect_timeout, None);
}

#[test]
fn hosts_are_chosen_as_asked() {
    assert_eq!(parse("host=h").target, None);
    for &(name, target) in TARGETS {
        assert_eq!(
            parse(&format!("target_session_attrs={name}")).target,
            Some(target)
        );
    }
    assert!(parse("load_balance_hosts=random").shuffle_hosts);
    assert!(parse("postgres://h?pgbouncer=true").pooler);
    assert!(!parse("postgres://h?pgbouncer=false").pooler);
}

#[test]
fn a_schema_stays_one_name() {
    for (query, options) in [
        ("schema=s", Some(r#"-c search_path="s""#)),
        ("schema=a%22%20-c%5C", Some(r#"-c search_path="a""\ -c\\""#)),
        (
            "schema=S&options=-c%20a.b%3D1",
            Some(r#"-c a.b=1 -c search_path="S""#),
        ),
        ("schema=public&pgbouncer=true", None),
    ] {
        assert_eq!(
            parse(&format!("postgres://h?{query}")).login.get_options(),
            options
        );
    }
}

#[test]
fn keys_that_ask_for_nothing_we_lack_are_accepted() {
    let settings = parse(
        "gssencmode=disable client_encoding=utf8 replication=false sslcompression=0 sslcrl='' \
         krbsrvname=postgres max_protocol_version=latest fallback_application_name=app \
         password=p passfile=unused require_auth=scram-sha-256 channel_binding=require",
    );
    assert_eq!(settings.login.get_application_name(), Some("app"));
}

#[test]
fn debug_shows_no_secret() {
    assert_no_secret(&format!(
        "{:?}",
        parse("host=h password=zq options=zq sslkey=zq")
    ));
}

#[test]
fn every_key_of_the_driver_is_taken() {
    let string = "user=u password=p dbname=d options=-cx.y=z application_name=a sslmode=require \
        sslnegotiation=direct host=h hostaddr=127.0.0.1 port=1 connect_timeout=2 \
        tcp_user_timeout=3 keepalives=1 keepalives_idle=4 keepalives_interval=5 \
        keepalives_retries=9 target_session_attrs=read-only channel_binding=require \
        load_balance_hosts=random";
    let theirs: tokio_postgres::Config = string.parse().unwrap();
    assert_eq!(parse(string).tcp.probes, theirs.get_keepalives_retries());
}
