use std::time::Duration;

use tokio_postgres::Config;

use super::{Settings, assert_refused, parse, summary};
use crate::Error;
use crate::postgres::connect::settings::{SslMode, environment};

fn from_env(variables: &[(&str, &str)]) -> Result<Settings, Error> {
    Settings::from_variables(&environment::cleaned(|wanted| {
        let found = variables.iter().find(|(name, _)| *name == wanted);
        found.map(|(_, value)| value.into())
    }))
}

#[test]
fn variables_fill_the_gaps_of_the_url() {
    let mut variables = vec![
        ("PGHOST", "other"),
        ("PGPORT", "7"),
        ("PGPASSWORD", "p\n"),
        ("PGSSLMODE", "verify-full"),
        ("PGCHANNELBINDING", ""),
    ];
    assert_eq!(summary(&from_env(&variables).unwrap()), "|p|other:7|");
    variables.push(("DATABASE_URL", "postgres://u@h/d"));
    let settings = from_env(&variables).unwrap();
    assert_eq!(summary(&settings), "u|p|h:7|d");
    assert_eq!(settings.tls.mode, SslMode::VerifyFull);
}

#[test]
fn a_password_keeps_its_blanks() {
    let settings = from_env(&[("PGHOST", " h "), ("PGPASSWORD", " p \r")]).unwrap();
    assert_eq!(summary(&settings), "| p |h:5432|");
}

#[test]
fn a_bad_environment_is_named() {
    assert_refused(from_env(&[]), "DATABASE_URL");
    assert_refused(from_env(&[("DATABASE_URL", "")]), "DATABASE_URL");
    for name in ["PGPORT", "PGSSLCRL", "PGGSSENCMODE", "PGREQUIREAUTH"] {
        assert_refused(
            from_env(&[("DATABASE_URL", "postgres://h"), (name, "zq")]),
            name,
        );
    }
}

#[test]
fn a_driver_config_means_the_same_as_its_string() {
    for text in [
        "host=h",
        "host=a,b port=1,2 hostaddr=127.0.0.1,::1 user=u password=p dbname=d options=o \
         application_name=n sslmode=require sslnegotiation=direct channel_binding=require \
         target_session_attrs=read-write load_balance_hosts=random connect_timeout=3 \
         keepalives=0 keepalives_idle=9 keepalives_interval=2 tcp_user_timeout=1500",
    ] {
        let view = |s: Settings| {
            let choice = (s.hosts, s.target, s.shuffle_hosts, s.connect_timeout);
            (choice, s.login, s.tcp, s.tls.mode, s.tls.direct)
        };
        let converted = Settings::from_config(&text.parse().unwrap()).unwrap();
        assert_eq!(view(converted), view(parse(text)));
    }
}

#[test]
fn a_driver_config_keeps_what_a_string_cannot_say() {
    let mut config = Config::new();
    assert_refused(Settings::from_config(&config), "no host");
    let timeout = Duration::from_millis(250);
    config.host("h").password([0xff]).connect_timeout(timeout);
    let settings = Settings::from_config(&config).unwrap();
    assert_eq!(settings.login.get_password(), Some(&[0xff][..]));
    assert_eq!(settings.connect_timeout, Some(timeout));
}
