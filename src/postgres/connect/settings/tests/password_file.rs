//! The defaults that a throwaway server cannot have. The suite compares the rest with psql.

use std::io::Write;

use super::parse;
use crate::postgres::connect::settings::hosts::default_host;

#[test]
fn what_is_left_out_is_matched_as_its_default() {
    let user = whoami::username().unwrap();
    let mut file = tempfile::NamedTempFile::new().unwrap();
    write!(file, "localhost:5432:{user}:{user}:found").unwrap();
    let path = file.path().to_str().unwrap().replace('\\', "/");
    for host in ["", default_host(), "localhost"] {
        let settings = parse(&format!("host='{host}' passfile='{path}'"));
        let finding = settings.password_file.unwrap().look_up(0, &settings.login);
        assert_eq!(finding.password.unwrap(), b"found", "{host}");
    }
}
