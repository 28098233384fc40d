//! The password file and the service file. Where libpq has an opinion, psql is asked too.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use mendpool::postgres::Credentials;
use mendpool::{ErrorKind, Pool, Postgres};
use tempfile::TempDir;
use testkit::{Cluster, Logs, Mode, Proxy};

use super::{STRING, WHO, cluster, from_env, psql_with, who};
use crate::support::{config, pool};

/// `super::PASSWORD`, as a password file has it.
const ESCAPED: &str = r"p@ss\: /w'\\é+";
const APP: &str = "app|postgres|127.0.0.1|x|public";

/// A home directory, in which each case runs as a process of its own.
struct Home(TempDir);

impl Home {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    /// Returns the path.
    fn write(&self, name: &str, text: impl AsRef<[u8]>) -> String {
        let path = self.0.path().join(name);
        fs::write(&path, text).unwrap();
        chmod(&path, 0o600);
        path.to_str().unwrap().to_owned()
    }

    fn path(&self) -> &str {
        self.0.path().to_str().unwrap()
    }

    fn with<'a>(&'a self, variables: &[(&'a str, &'a str)]) -> Vec<(&'a str, &'a str)> {
        let own = [("HOME", self.path()), ("PGSYSCONFDIR", self.path())];
        [&own, variables].concat()
    }

    async fn ours(&self, variables: &[(&str, &str)]) -> String {
        let found = from_env(&self.with(variables)).await;
        assert!(!found.contains("p@ss") && !found.contains("zq"), "{found}");
        found
    }

    /// `Err` has words of our error, where psql fails too.
    async fn assert_like_psql(
        &self,
        cluster: &Cluster,
        (string, variables): (&str, &[(&str, &str)]),
        expected: Result<&str, &str>,
    ) {
        let case = format!("{string} {variables:?} {expected:?}");
        let ours = [&[("DATABASE_URL", string)], variables].concat();
        let ours = self.ours(&ours).await;
        match expected {
            Ok(answer) => assert_eq!(ours, answer, "{case}"),
            Err(words) => assert!(ours.contains(words), "{case}: {ours}"),
        }
        // Before version 15, libpq ignores HOME.
        let [passwords, services] =
            [".pgpass", ".pg_service.conf"].map(|name| format!("{}/{name}", self.path()));
        let defaults = [("PGPASSFILE", &*passwords), ("PGSERVICEFILE", &*services)];
        let variables = [&defaults, variables].concat();
        let theirs = psql_with(cluster, string, WHO, &self.with(&variables)).await;
        assert_eq!(theirs.as_deref(), expected.ok(), "psql: {case}");
    }
}

fn chmod(path: impl AsRef<Path>, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

/// With no password. A later key overrides an earlier one.
fn string(cluster: &Cluster, keys: &str) -> String {
    let port = cluster.port();
    format!("host=127.0.0.1 port={port} user=app dbname=postgres application_name=x {keys}")
}

#[tokio::test]
async fn lines_of_the_password_file_match_as_in_libpq() {
    let (cluster, home) = (cluster().await, Home::new());
    let (port, socket) = (cluster.port(), cluster.socket_dir().display());
    let over_socket = format!("host={socket}");
    let (no_line, first) = (Err("~/.pgpass has no line for"), Err("from line 1 of"));
    // In each file, PW stands for the right password.
    #[rustfmt::skip]
    let cases = [
        (&*format!("127.0.0.1:{port}:postgres:app:PW"), "", Ok(APP)),
        ("*:*:*:*:PW:a comment\n", "", Ok(APP)),
        ("#*:*:*:*:zq\n\nb:*:*:*:zq\n*:1:*:*:zq\n*:*:d:*:zq\n*:*:*:ap:zq\n*:*:*:*\n*:*:*:*:PW", "", Ok(APP)),
        ("*:*:*:*:zq\n*:*:*:app:PW", "", first),
        ("*:*:*:*:\n*:*:*:*:PW", "", Err("has an empty password")),
        ("*:*:*:*:zq\r\n", "", first),
        ("*:*:*:*:PW\r\n", "", Ok(APP)),
        ("*:*:*:*:PW \n", "", Err("ends in a blank")),
        (" *:*:*:*:PW\n127.*:*:*:*:PW\n\\*:*:*:*:PW\n*:*:*:APP:PW", "", no_line),
        (r"*:*:*:\a\pp:PW", "", Ok(APP)),
        ("*:*:*:*:PW", "password=zq", Err("password authentication failed")),
        ("*:*:*:*:PW", "password=''", Ok(APP)),
        // The database defaults to the user's name.
        ("*:*:app:app:PW", "dbname=''", Err("database \"app\" does not exist")),
        ("localhost:*:*:*:PW", "", no_line),
        ("127.0.0.1:*:*:*:zq\nname:*:*:*:PW", "host=name hostaddr=127.0.0.1", Ok(APP)),
        ("127.0.0.1:*:*:*:PW", "host='' hostaddr=127.0.0.1", Ok(APP)),
        ("::1:*:*:*:PW", "host=::1 hostaddr=127.0.0.1", Ok(APP)),
        (r"\:\:1:*:*:*:PW", "host=::1 hostaddr=127.0.0.1", Ok(APP)),
        (&format!("{socket}:{port}:*:*:PW"), &over_socket, Ok("app|postgres|socket|x|public")),
        // Only the default directory counts as localhost.
        ("localhost:*:*:*:PW", &over_socket, no_line),
    ];
    for (file, keys, expected) in cases {
        home.write(".pgpass", file.replace("PW", ESCAPED));
        let string = string(&cluster, keys);
        home.assert_like_psql(&cluster, (&string, &[]), expected)
            .await;
    }
}

#[tokio::test]
async fn each_host_has_its_own_password() {
    let (cluster, home) = (cluster().await, Home::new());
    let down = Proxy::start(cluster.addr()).await;
    down.on_connect(Mode::Refuse);
    let (first, second) = (down.port(), cluster.port());
    home.write(
        ".pgpass",
        format!("*:{first}:*:*:zq\n*:{second}:*:*:{ESCAPED}"),
    );
    let hosts = format!("host=127.0.0.1,127.0.0.1 port={first},{second}");
    home.assert_like_psql(&cluster, (&string(&cluster, &hosts), &[]), Ok(APP))
        .await;
}

#[tokio::test]
async fn the_password_file_is_chosen_and_checked_as_in_libpq() {
    let (cluster, home) = (cluster().await, Home::new());
    let line = format!("*:*:*:*:{ESCAPED}\n");
    let (right, wrong) = (
        home.write("right", &line),
        home.write("wrong", "*:*:*:*:zq"),
    );
    let (shared, read_only) = (home.write("shared", &line), home.write("read_only", &line));
    chmod(&shared, 0o640);
    chmod(&read_only, 0o400);
    home.write(".pgpass", &line);
    let named = |path: &str| format!("passfile={path}");
    #[rustfmt::skip]
    let cases = [
        ("", &[("PGPASSFILE", &*wrong)][..], Err("from line 1 of the file in `passfile`")),
        (&named(&right), &[("PGPASSFILE", &wrong)], Ok(APP)),
        (&named(&right), &[("PGPASSWORD", "zq")], Err("password authentication failed")),
        (&named(&read_only), &[], Ok(APP)),
        (&named(&shared), &[], Err("chmod 0600")),
        (&named(home.path()), &[], Err("not a plain file")),
        (&named("zq"), &[], Err("was not used")),
        // A server that asks for no password does not need the file.
        (
            &format!("passfile=zq user=postgres host={}", cluster.socket_dir().display()),
            &[],
            Ok("postgres|postgres|socket|x|public"),
        ),
    ];
    for (keys, variables, expected) in cases {
        home.assert_like_psql(&cluster, (&string(&cluster, keys), variables), expected)
            .await;
    }
}

#[tokio::test]
async fn the_password_file_can_be_rotated_and_yields_to_a_provider() {
    let (cluster, home) = (cluster().await, Home::new());
    let path = home.write("passwords", "*:*:*:*:zq");
    let string = string(&cluster, &format!("passfile={path}"));
    let logs = Logs::of("passfile");
    let pool = pool(&string, config("passfile"));
    let error = who(&pool).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::LoginRefused);

    let provided = Postgres::new(&string).unwrap();
    let provided = provided.credentials(|| async { Ok(Credentials::password(super::PASSWORD)) });
    let provided = Pool::with_backend(provided, config("passfile")).unwrap();
    assert_eq!(who(&provided).await.unwrap(), APP);

    home.write("passwords", format!("*:*:*:*:{ESCAPED}"));
    assert_eq!(who(&pool).await.unwrap(), APP);
    let logs = logs.all().concat();
    assert!(logs.contains("from line 1"), "{logs}");
    let shown = format!("{error:?} {pool:?} {logs}");
    assert!(!shown.contains("zq") && !shown.contains("p@ss"), "{shown}");
}

fn service(cluster: &Cluster, name: &str, application: &str) -> String {
    let (port, password) = (cluster.port(), super::PASSWORD);
    format!(
        "[{name}]\napplication_name={application}\nhost=127.0.0.1\nport={port}\nuser=app\n\
         password={password}\ndbname=postgres\n"
    )
}

#[tokio::test]
async fn a_service_is_found_and_ranked_as_in_libpq() {
    let (cluster, home) = (cluster().await, Home::new());
    let section = |name, application| service(&cluster, name, application);
    let users = section("ab", "longer") + &section("a", "user") + &section("a", "again");
    home.write(".pg_service.conf", users);
    home.write(
        "pg_service.conf",
        section("a", "system") + "options=-csearch_path=s\n" + &section("b", "system"),
    );
    let other = home.write("other", section("ab", "other"));
    #[rustfmt::skip]
    let cases = [
        ("service=a", &[][..], Ok("user|public")),
        ("postgres://?service=b", &[], Ok("system|public")),
        ("", &[("PGSERVICE", "a")], Ok("user|public")),
        ("service=b", &[("PGSERVICE", "a")], Ok("system|public")),
        ("service=a application_name=own", &[], Ok("own|public")),
        ("service=a", &[("PGAPPNAME", "env"), ("PGOPTIONS", "-csearch_path=s")], Ok("user|s")),
        ("service=ab", &[("PGSERVICEFILE", &other)], Ok("other|public")),
        ("service=a", &[("PGSERVICEFILE", &other)], Ok("system|s")),
        ("service=b", &[("PGSERVICEFILE", "zq")], Err("cannot read the service file")),
        ("service=A", &[], Err("names no section of")),
        ("", &[("PGSERVICE", "zq")], Err("(from PGSERVICE)")),
    ];
    for (string, variables, expected) in cases {
        let answer = expected.map(|end| format!("app|postgres|127.0.0.1|{end}"));
        let expected = answer.as_deref().map_err(|words| *words);
        home.assert_like_psql(&cluster, (string, variables), expected)
            .await;
    }
}

#[tokio::test]
async fn lines_of_the_service_file_are_read_as_in_libpq() {
    let (cluster, home) = (cluster().await, Home::new());
    let clean = service(&cluster, "a", "x");
    let passfile = home.write("passwords", format!("*:*:*:*:{ESCAPED}"));
    let starting = |line: &str| clean.replace("[a]\n", &format!("[a]\n{line}\n"));
    #[rustfmt::skip]
    let cases = [
        (clean.replace('\n', " \t\r\n\r\n  # a comment\r\n  "), Ok(APP)),
        (format!("zq\n[b]\nzq\n{clean}user=zq\n[c]\nzq"), Ok(APP)),
        (starting(&format!("password=\npassfile={passfile}")), Ok(APP)),
        (starting("application_name= 'a=b' # c"), Ok("app|postgres|127.0.0.1| 'a=b' # c|public")),
        (starting("sslmode=require"), Err("does not offer TLS")),
        (starting("sslmode=zq"), Err("`sslmode` (from line 2 of")),
        (starting("password = zq"), Err("has a blank before its =")),
        (starting("zq"), Err("is not key=value")),
        (starting("zq=zq"), Err("has an unknown key")),
        (starting("service=b"), Err("a service within a service")),
    ];
    for (file, expected) in cases {
        home.write(".pg_service.conf", file);
        home.assert_like_psql(&cluster, ("service=a", &[]), expected)
            .await;
    }
}

#[tokio::test]
async fn what_an_editor_does_to_a_file_is_ignored_or_named() {
    let (cluster, home) = (cluster().await, Home::new());
    for (name, text, string) in [
        (
            ".pgpass",
            format!("*:*:*:*:{ESCAPED}\n"),
            string(&cluster, ""),
        ),
        (
            ".pg_service.conf",
            service(&cluster, "a", "x"),
            "service=a".into(),
        ),
    ] {
        let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        let utf16 = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let latin1_comment = [b"# caf\xe9\n", text.as_bytes()].concat();
        let joined = format!("\u{feff}# another file\r\n{windows}");
        for (bytes, expected) in [
            (joined.into(), APP),
            (windows.into(), APP),
            (latin1_comment, APP),
            (utf16, "UTF-16"),
        ] {
            home.write(name, bytes);
            let found = home.ours(&[("DATABASE_URL", &string)]).await;
            assert!(found.contains(expected), "{name}: {found}");
        }
    }
}

#[tokio::test]
async fn a_string_alone_finds_the_files_as_libpq_does() {
    let (cluster, home) = (cluster().await, Home::new());
    home.write(".pgpass", "*:*:*:*:zq");
    let services = home.write("services", service(&cluster, "a", "x"));
    let passwords = home.write("passwords", format!("*:*:*:*:{ESCAPED}"));
    for string in [&string(&cluster, ""), "service=a"] {
        let variables = [
            (STRING, string),
            ("PGSERVICEFILE", &services),
            ("PGSERVICE", "zq"),
            ("PGPASSFILE", &passwords),
        ];
        assert_eq!(home.ours(&variables).await, APP);
    }
}
