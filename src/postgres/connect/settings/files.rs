//! Where libpq keeps a user's files, and how one is read.

use std::io;
use std::path::{Path, PathBuf};

/// The home directory, or on Windows `%APPDATA%\postgresql`.
pub(crate) fn home() -> Option<PathBuf> {
    match cfg!(windows) {
        true => std::env::var_os("APPDATA").map(|data| Path::new(&data).join("postgresql")),
        false => std::env::home_dir(),
    }
}

/// The lines that are not empty, with their numbers and without their ends. A byte order mark is
/// dropped from any line, since files that have one may have been joined.
///
/// They stay bytes, so that a comment in Latin-1 does not spoil the file.
pub(super) fn read_lines(path: &Path) -> io::Result<Vec<(usize, Vec<u8>)>> {
    let bytes = std::fs::read(path)?;
    if bytes.contains(&0) {
        return Err(io::Error::other(
            "it has a NUL byte; was it saved as UTF-16?",
        ));
    }
    let lines = bytes.split(|&byte| byte == b'\n').map(|mut line| {
        while let [rest @ .., b'\r'] = line {
            line = rest;
        }
        let mark = "\u{feff}".as_bytes();
        line.strip_prefix(mark).unwrap_or(line).to_vec()
    });
    Ok((1..)
        .zip(lines)
        .filter(|(_, line)| !line.is_empty())
        .collect())
}
