//! Finding programs. The search itself is `scripts/tools/find`, which the scripts use too.

use std::collections::BTreeMap;
use std::env;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use parking_lot::Mutex;

/// One of PostgreSQL's programs.
pub(crate) fn postgres(name: &str) -> PathBuf {
    program("postgres").with_file_name(name)
}

/// The path of a program that is on the machine, or in `target/tools`.
pub fn program(name: &str) -> PathBuf {
    static FOUND: Mutex<BTreeMap<String, PathBuf>> = Mutex::new(BTreeMap::new());
    let mut found = FOUND.lock();
    let path = found.entry(name.into()).or_insert_with(|| find(name));
    path.clone()
}

fn find(name: &str) -> PathBuf {
    let output = Command::new(script()).arg(name).output();
    let output = output.expect("run scripts/tools/find");
    assert!(
        output.status.success(),
        "{name} was not found: scripts/test or scripts/bench fetches it, or says how to get it"
    );
    OsStr::from_bytes(output.stdout.trim_ascii_end()).into()
}

fn script() -> PathBuf {
    // Cargo does not rebuild a checkout that has moved, so the path of the build comes second.
    let package = env::var_os("CARGO_MANIFEST_DIR").unwrap_or(env!("CARGO_MANIFEST_DIR").into());
    Path::new(&package)
        .ancestors()
        .map(|dir| dir.join("scripts/tools/find"))
        .find(|script| script.is_file())
        .unwrap_or_else(|| panic!("{package:?} is not in mendpool's checkout"))
}
