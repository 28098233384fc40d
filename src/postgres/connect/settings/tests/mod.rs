mod accepted;
mod password_file;
mod refused;
mod sources;

use super::Settings;
use crate::{Error, ErrorKind};

#[track_caller]
fn parse(text: &str) -> Settings {
    Settings::parse(text).unwrap_or_else(|error| panic!("{text}: {error}"))
}

/// `user|password|hosts|dbname`
fn summary(settings: &Settings) -> String {
    let login = &settings.login;
    let hosts: Vec<_> = settings.hosts.iter().map(ToString::to_string).collect();
    [
        login.get_user().unwrap_or_default(),
        &String::from_utf8_lossy(login.get_password().unwrap_or_default()),
        &hosts.join(","),
        login.get_dbname().unwrap_or_default(),
    ]
    .join("|")
}

/// Every secret in these tests is made of `zq` and `777`.
#[track_caller]
fn assert_refused(result: Result<Settings, Error>, cause: &str) {
    let error = result.expect_err(cause);
    assert_eq!(error.kind(), ErrorKind::Config);
    assert!(error.to_string().contains(cause), "{cause}: {error}");
    assert_no_secret(&format!("{error:?}"));
}

#[track_caller]
fn assert_no_secret(shown: &str) {
    assert!(!shown.contains("zq") && !shown.contains("777"), "{shown}");
}
