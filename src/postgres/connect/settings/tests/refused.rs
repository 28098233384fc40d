use super::{Settings, assert_no_secret, assert_refused, summary};

#[track_caller]
fn refused(cases: &[(&str, &str)]) {
    for (text, cause) in cases {
        assert_refused(Settings::parse(text), cause);
    }
}

#[test]
fn what_is_no_libpq_string() {
    refused(&[
        ("", "empty"),
        (" ''\n", "empty"),
        ("DATABASE_URL=", "empty"),
        (&format!("password={}", "zq".repeat(32 * 1024)), "64 KiB"),
        ("jdbc:postgresql://h/d?password=zq", "JDBC"),
        ("Host=h;Username=u;Password=zq", "ADO.NET"),
        ("User ID=u;Password=zq", "ADO.NET"),
        ("host=h;password=zq", "ADO.NET"),
        ("mysql://u:zq@h", "scheme"),
        ("zq", "key=value"),
        ("zq==", "unknown key"),
        ("host=h password=zq\0", "NUL"),
        ("postgres://u:zq%00@h", "NUL"),
        ("psql 'postgres://u:zq@h' -c 'x'", "quote"),
        ("postgres://u:zq@h/d\nsslmode=require", "line break"),
    ]);
}

#[test]
fn bad_keys_and_values() {
    refused(&[
        (
            "postgres://u:zq@h?connection_limit=5",
            "PoolConfig::max_size",
        ),
        ("postgres://u:zq@h?sslmod=require", "`sslmod`"),
        ("postgres://h?sslmode=zq", "verify-full"),
        ("postgres://h?sslmode=", "verify-full"),
        ("postgres://h?sslmode", "no ="),
        ("postgres://u:zq", "`port`"),
        ("postgres://h:77777", "`port`"),
        ("port=0", "`port`"),
        ("host=a,b,c port=1,2", "`port`"),
        ("host=a,b hostaddr=::1", "`hostaddr`"),
        ("hostaddr=zq", "`hostaddr`"),
        ("host=h:777", "`host`"),
        ("host=postgres://u:zq@h", "`host`"),
        ("dbname=postgres://u:zq@h", "`dbname`"),
        (&format!("host=/{}", "d".repeat(200)), "`host`"),
        ("postgres://::1/d", "IPv6"),
        ("postgres://[::1/d", "IPv6"),
        ("connect_timeout=5s", "whole number"),
        ("keepalives_count=128", "at most 127"),
        ("keepalives_count=2 keepalives_retries=3", "contradicts"),
    ]);
}

#[test]
fn unescaped_characters() {
    refused(&[
        ("postgres://u:zq@zq@h/d", "unescaped @"),
        ("postgres://u:777/zq@h/d", "unescaped @ or /"),
        ("postgres://u:777?zq=zq@h/d", "unescaped @ or ?"),
        ("postgres://u:777/?zq=zq@h/d", "unknown key"),
        ("postgres://u:zq%zq@h", "unescaped %"),
        ("postgres://u:zq%ff@h", "UTF-8"),
        ("postgres://h?password=zq#zq", "unescaped #"),
        ("postgres://h?password=zq&zq=1", "pair number 2"),
        ("host=h password=zq zq", "single quotes"),
        ("host=h password=zq zq=1", "pair number 3"),
        ("password='zq", "closing quote"),
        ("password=zq\\", "backslash"),
    ]);
}

#[test]
fn typing_that_would_swallow_a_security_setting() {
    refused(&[
        ("postgres://h/d&sslmode=require", "begin with ?"),
        ("postgres://h/d sslmode=require", "space"),
        (
            "postgres://h/d?application_name=a?sslmode=require",
            "unescaped =",
        ),
        ("password= sslmode=require", "no value"),
        ("user=u\u{a0}sslmode=require", "non-ASCII space"),
    ]);
}

#[test]
fn security_that_cannot_be_honoured() {
    for text in [
        "gssencmode=require",
        "require_auth=scram-sha-256",
        "sslcrl=f",
        "sslcrldir=d",
        "sslpassword=zq",
        "requirepeer=u",
        "sslcertmode=require",
        "oauth_client_secret=zq",
        "replication=database",
        "client_encoding=LATIN1",
        "ssl_max_protocol_version=TLSv1.1",
        "sslmode=require sslrootcert=system",
        "sslmode=prefer requiressl=1",
        "sslnegotiation=direct",
        "channel_binding=require sslmode=disable",
    ] {
        let (key, _) = text.split_once('=').unwrap();
        assert_refused(Settings::parse(text), key);
    }
}

#[test]
fn an_unescaped_password_is_read_whole_or_refused_unseen() {
    let pieces = [
        "zq", "777", "@", "/", "?", "#", ":", " ", "%", "&", "=", ",", "[", "'", "é",
    ];
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..20_000 {
        let password: String = (0..random.usize(1..8))
            .map(|_| pieces[random.usize(..pieces.len())])
            .collect();
        match Settings::parse(&format!("postgres://u:{password}@h/d")) {
            Ok(_) if password.contains("%777") => {}
            Ok(settings) => assert_eq!(summary(&settings), format!("u|{password}|h:5432|d")),
            Err(error) => assert_no_secret(&error.to_string()),
        }
        if let Err(error) = Settings::parse(&format!("host=h password={password} user=u")) {
            assert_no_secret(&error.to_string());
        }
    }
}
