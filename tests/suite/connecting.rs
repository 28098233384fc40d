//! Connection strings, the driver's configuration and the environment, against real servers.

mod files;
mod variables;

use std::net::Ipv6Addr;

use mendpool::tokio_postgres::Config;
use mendpool::{Error, ErrorKind, PgPool, Pool, PoolConfig, Postgres};
use testkit::{Certificates, Cluster, Mode, PgBouncer, Proxy, eventually};
use tokio::net::{TcpListener, TcpStream};
use tokio::process::Command;

use crate::support::{config, pool};

const PASSWORD: &str = r"p@ss: /w'\é+";
const ENCODED: &str = "p%40ss%3A%20%2Fw'%5C%C3%A9+";
const WHO: &str = "SELECT concat_ws('|', current_user, current_database(), \
    coalesce(host(inet_server_addr()), 'socket'), current_setting('application_name'), \
    current_schema)";

/// Asks everyone for a password.
async fn cluster() -> Cluster {
    let cluster = Cluster::builder()
        .with_templates()
        .setting("password_encryption", "scram-sha-256")
        .hba("local all all scram-sha-256\nhost all all samenet scram-sha-256")
        .start()
        .await;
    cluster.sql(r#"CREATE DATABASE "my db""#).await;
    let setup = format!(
        r#"CREATE USER app PASSWORD $${PASSWORD}$$; CREATE USER "me@corp.example" PASSWORD 'pw';
           CREATE SCHEMA s AUTHORIZATION app; CREATE SCHEMA "My Schema" AUTHORIZATION app"#
    );
    cluster.sql(&setup).await;
    cluster
}

async fn who(pool: &PgPool) -> Result<String, Error> {
    Ok(pool.query_one(WHO, &[]).await?.get(0))
}

/// libpq's answer, with no variable or file of the user who runs the tests.
pub async fn psql(cluster: &Cluster, string: &str, sql: &str) -> Option<String> {
    psql_with(cluster, string, sql, &[]).await
}

async fn psql_with(
    cluster: &Cluster,
    string: &str,
    sql: &str,
    variables: &[(&str, &str)],
) -> Option<String> {
    let home = tempfile::tempdir().unwrap();
    let output = Command::new(cluster.program("psql"))
        .env_clear()
        .env("HOME", home.path())
        .envs(variables.iter().copied())
        .args(["-XwAt", "-d", string, "-c", sql])
        .output();
    let output = output.await.unwrap();
    let answer = String::from_utf8(output.stdout).unwrap();
    output.status.success().then(|| answer.trim().to_owned())
}

#[tokio::test]
async fn a_string_means_what_it_means_to_psql() {
    let cluster = cluster().await;
    let bystander = Proxy::start(cluster.addr()).await;
    let (addr, port, other) = (cluster.addr(), cluster.port(), bystander.addr());
    let socket = cluster.socket_dir().to_str().unwrap();
    let encoded_socket = socket.replace('/', "%2F");
    let app = format!("postgres://app:{ENCODED}@");
    let keywords = r"user=app password='p@ss: /w\'\\é+'";
    for (string, expected) in [
        (
            format!("{app}{addr}/my%20db?application_name=a+b"),
            "app|my db|127.0.0.1|a+b|public",
        ),
        (
            format!("host = 127.0.0.1 port={port} {keywords} dbname='my db' application_name=x"),
            "app|my db|127.0.0.1|x|public",
        ),
        (
            format!(
                "postgresql://{addr}/postgres?user=me@corp.example&password=pw&application_name=x"
            ),
            "me@corp.example|postgres|127.0.0.1|x|public",
        ),
        (
            format!(
                "{app}{other}/nowhere?host={socket}&port={port}&dbname=postgres&application_name=x"
            ),
            "app|postgres|socket|x|public",
        ),
        (
            format!("{app}{encoded_socket}:{port}/postgres?sslmode=require&application_name=x"),
            "app|postgres|socket|x|public",
        ),
        (
            format!(
                "host={socket} hostaddr=127.0.0.1 port={port} {keywords} dbname=postgres application_name=x"
            ),
            "app|postgres|127.0.0.1|x|public",
        ),
        (
            format!("{app}{addr}/postgres?options=-c%20search_path%3Ds&application_name=x"),
            "app|postgres|127.0.0.1|x|s",
        ),
        (
            format!(
                "{app}{addr}/postgres?keepalives_count=3&keepalives_idle=60&tcp_user_timeout=9000&connect_timeout=30&gssencmode=disable&client_encoding=UTF8&target_session_attrs=read-write&application_name=x"
            ),
            "app|postgres|127.0.0.1|x|public",
        ),
    ] {
        let ours = who(&pool(&string, config("like_psql"))).await;
        assert_eq!(ours.expect(&string), expected, "{string}");
        let theirs = psql(&cluster, &string, WHO).await;
        assert_eq!(theirs.expect(&string), expected, "{string}");
    }
    assert_eq!(bystander.attempts(), 0);
}

#[tokio::test]
async fn a_string_works_as_its_provider_gave_it() {
    let cluster = cluster().await;
    let rest = format!("://app:{ENCODED}@{}/postgres", cluster.addr());
    for (string, schema) in [
        (format!(" \tpostgres{rest}\r\n"), "public"),
        (format!("postgresql+asyncpg{rest}"), "public"),
        (format!("DATABASE_URL=\"postgres{rest}?supa=x\""), "public"),
        (format!("postgres{rest}?pgbouncer=true"), "public"),
        (format!("postgres{rest}?schema=s"), "s"),
        (format!("postgres{rest}?schema=My%20Schema"), "My Schema"),
    ] {
        let found = who(&pool(&string, config("pasted"))).await.expect(&string);
        assert_eq!(found, format!("app|postgres|127.0.0.1||{schema}"));
    }
}

#[tokio::test]
async fn ipv6_works_in_both_forms_with_and_without_tls() {
    let cluster = Cluster::builder().tls(&Certificates::new()).start().await;
    let listener = TcpListener::bind((Ipv6Addr::LOCALHOST, 0)).await.unwrap();
    let (port, target) = (listener.local_addr().unwrap().port(), cluster.addr());
    tokio::spawn(async move {
        while let Ok((mut client, _)) = listener.accept().await {
            let mut server = TcpStream::connect(target).await.unwrap();
            tokio::spawn(
                async move { tokio::io::copy_bidirectional(&mut client, &mut server).await },
            );
        }
    });
    for string in [
        format!("postgres://postgres@[::1]:{port}/postgres?sslmode=disable"),
        format!("postgres://postgres@[::1]:{port}/postgres?sslmode=require"),
        format!("host=::1 port={port} user=postgres"),
        format!("hostaddr=::1 port={port} user=postgres"),
    ] {
        let pool = pool(&string, config("ipv6"));
        let found = who(&pool).await.expect(&string);
        assert_eq!(found, "postgres|postgres|127.0.0.1||public");
        assert!(format!("{pool:?}").contains(&format!("[::1]:{port}")));
    }
}

#[tokio::test]
async fn the_drivers_own_config_is_taken() {
    let cluster = cluster().await;
    let mut login = Config::new();
    login.port(cluster.port()).user("app").password(PASSWORD);
    login.dbname("postgres").application_name("x");
    login.options("-c search_path=s");
    for (driver, address) in [
        (login.clone().host("127.0.0.1"), "127.0.0.1"),
        (login.clone().hostaddr(cluster.addr().ip()), "127.0.0.1"),
        (login.clone().host_path(cluster.socket_dir()), "socket"),
    ] {
        let postgres = Postgres::from_config(driver).unwrap();
        let pool = Pool::with_backend(postgres, config("from_config")).unwrap();
        assert_eq!(
            who(&pool).await.unwrap(),
            format!("app|postgres|{address}|x|s")
        );
    }
}

/// What `Postgres::from_env` reaches, or its error, in a process with only these variables.
pub async fn from_env(variables: &[(&str, &str)]) -> String {
    let home = tempfile::tempdir().unwrap();
    let output = Command::new(std::env::current_exe().unwrap())
        .args([
            "--exact",
            "--nocapture",
            "connecting::the_environment_is_read",
        ])
        .env_clear()
        .env(IS_CHILD, "1")
        .env("HOME", home.path())
        .envs(variables.iter().copied())
        .output();
    let output = output.await.unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stderr).unwrap()
}

const IS_CHILD: &str = "MENDPOOL_TEST_CHILD";
/// Makes the child call `Postgres::new` with this string instead.
const STRING: &str = "MENDPOOL_TEST_STRING";
/// Makes the child call `Postgres::from_config` with what the driver reads from this string.
const DRIVER_STRING: &str = "MENDPOOL_TEST_DRIVER_STRING";
/// Makes the child run this query instead of `WHO`.
const QUERY: &str = "MENDPOOL_TEST_QUERY";

#[tokio::test]
async fn the_environment_is_read() {
    // Threads cannot safely change their own environment, so this test runs itself as a child.
    if std::env::var_os(IS_CHILD).is_some() {
        let found = async {
            let postgres = match [STRING, DRIVER_STRING].map(std::env::var) {
                [Ok(string), _] => Postgres::new(&string)?,
                [_, Ok(string)] => Postgres::from_config(&string.parse().unwrap())?,
                _ => Postgres::from_env()?,
            };
            let pool = Pool::with_backend(postgres, PoolConfig::default())?;
            let sql = std::env::var(QUERY).unwrap_or(WHO.into());
            Ok::<String, Error>(pool.query_one(&sql, &[]).await?.get(0))
        };
        return eprint!("{}", found.await.unwrap_or_else(|error| error.to_string()));
    }
    let cluster = cluster().await;
    let port = cluster.port().to_string();
    let libpq = [
        ("PGHOST", cluster.socket_dir().to_str().unwrap()),
        ("PGPORT", &port),
        ("PGUSER", "app"),
        ("PGPASSWORD", PASSWORD),
        ("PGDATABASE", "my db"),
        ("PGAPPNAME", "x"),
    ];
    let url = format!("postgres://{}/postgres\n", cluster.addr());
    let and = |more: &[_]| [&libpq[..], more].concat();
    for (variables, expected) in [
        (and(&[]), "app|my db|socket|x|public"),
        (and(&[("DATABASE_URL", "")]), "app|my db|socket|x|public"),
        (
            and(&[("DATABASE_URL", &*url)]),
            "app|postgres|127.0.0.1|x|public",
        ),
        (
            and(&[("DATABASE_URL", &*url), ("PGSSLMODE", "require")]),
            "does not offer TLS",
        ),
        (and(&[("PGSSLMODE", "always")]), "PGSSLMODE"),
    ] {
        let found = from_env(&variables).await;
        assert!(found.contains(expected), "{variables:?}: {found}");
    }
}

#[tokio::test]
async fn pgbouncer_takes_a_password_and_its_refusals_are_understood() {
    let cluster = Cluster::start().await;
    let bouncer = PgBouncer::start_with_password(&cluster, "pw", "").await;
    let url = |login, rest| format!("postgres://{login}@{}/{rest}", bouncer.addr());
    for rest in ["postgres", "postgres?pgbouncer=true&schema=public"] {
        let pool = pool(&url("postgres:pw", rest), config("bounced"));
        assert!(who(&pool).await.unwrap().starts_with("postgres|postgres|"));
    }
    for (string, cause) in [
        (url("postgres:wrong", "postgres"), "authentication failed"),
        (url("postgres:pw", "nowhere"), "nowhere"),
        (
            url("postgres:pw", "postgres?options=-c%20work_mem%3D1MB"),
            "unsupported startup parameter",
        ),
    ] {
        let error = who(&pool(&string, config("bounced"))).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::LoginRefused, "{error}");
        assert!(error.to_string().contains(cause), "{error}");
    }
}

#[tokio::test]
async fn a_proxy_with_one_code_for_everything_is_understood_by_its_words() {
    let cluster = Cluster::start().await;
    let proxy = Proxy::start(cluster.addr()).await;
    let say = |message| {
        proxy.on_connect(Mode::Reject {
            code: "XX000",
            message,
        })
    };

    say("password authentication failed for user 'postgres'");
    let error = who(&pool(&proxy.url(), config("one_code"))).await;
    assert_eq!(error.unwrap_err().kind(), ErrorKind::LoginRefused);

    say("Couldn't connect to compute node");
    let pool = pool(&proxy.url(), config("one_code"));
    let (found, ()) = tokio::join!(who(&pool), async {
        eventually("dials fail", || async { pool.status().connect_errors >= 3 }).await;
        proxy.on_connect(Mode::Forward);
    });
    found.unwrap();
}

/// The feature is turned on in this crate's dev-dependencies alone, as an app would do it.
#[tokio::test]
async fn a_type_feature_of_the_driver_reaches_the_pool() {
    let cluster = Cluster::start().await;
    let pool = pool(&cluster.url(), config("type_feature"));
    let value = serde_json::json!({ "a": [1, null] });
    let row = pool.query_one("SELECT $1::jsonb", &[&value]).await.unwrap();
    assert_eq!(row.get::<_, serde_json::Value>(0), value);
}
