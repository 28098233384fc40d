//! `~/.pgpass`, or the file that `passfile` names: lines of `host:port:database:user:password`.
//!
//! Messages name the key rather than the path, where a password may have been put by mistake.

use std::io;
use std::path::PathBuf;

use tokio_postgres::Config;

use super::hosts::{self, Written};
use super::{Params, files};

const DEFAULT_NAME: &str = if cfg!(windows) {
    "pgpass.conf"
} else {
    ".pgpass"
};

#[derive(Clone)]
pub(crate) struct PasswordFile {
    path: PathBuf,
    is_default: bool,
    /// In the order of `Settings::hosts`.
    hosts: Vec<Written>,
}

/// What the file has for one login.
#[derive(Default)]
pub(crate) struct Finding {
    pub password: Option<Vec<u8>>,
    /// Where the password came from, or why there is none: for the error if the login is refused.
    pub note: Option<String>,
}

impl PasswordFile {
    pub(super) fn locate(params: &Params, hosts: Vec<Written>) -> Option<Self> {
        let named = params.get("passfile").map(PathBuf::from);
        Some(Self {
            is_default: named.is_none(),
            path: named.or_else(|| Some(files::home()?.join(DEFAULT_NAME)))?,
            hosts,
        })
    }

    /// Reads the file, so it blocks. As in libpq, one that cannot be used is no error, since the
    /// server may not ask for a password.
    pub fn look_up(&self, host: usize, login: &Config) -> Finding {
        let file = match self.is_default {
            true => format!("~/{DEFAULT_NAME}"),
            false => "the file in `passfile` or PGPASSFILE".into(),
        };
        match self.search(host, login, &file) {
            Ok(finding) => finding,
            Err(error) if self.is_default && error.kind() == io::ErrorKind::NotFound => {
                Finding::default()
            }
            Err(error) => Finding::none(format!("{file} was not used: {error}")),
        }
    }

    fn search(&self, host: usize, login: &Config, file: &str) -> io::Result<Finding> {
        self.check_permissions()?;
        let wanted = self.fields(host, login)?;
        let lines = files::read_lines(&self.path)?;
        let first_match = lines.iter().find_map(|(number, line)| {
            let mut wanted = wanted.iter();
            let rest = wanted.try_fold(&line[..], |rest, field| skip_field(rest, field))?;
            Some((number, password(rest)))
        });
        let Some((number, password)) = first_match else {
            let wanted = wanted.join(":");
            return Ok(Finding::none(format!("{file} has no line for {wanted}")));
        };
        let line = format!("line {number} of {file}");
        let note = match password.last() {
            None => return Ok(Finding::none(format!("{line} has an empty password"))),
            Some(b' ' | b'\t') => format!("the password is from {line}, which ends in a blank"),
            Some(_) => format!("the password is from {line}"),
        };
        Ok(Finding {
            password: Some(password),
            note: Some(note),
        })
    }

    fn check_permissions(&self) -> io::Result<()> {
        let metadata = self.path.metadata()?;
        if !metadata.is_file() {
            return Err(io::Error::other("it is not a plain file"));
        }
        #[cfg(unix)]
        if std::os::unix::fs::MetadataExt::mode(&metadata) & 0o077 != 0 {
            return Err(io::Error::other(
                "its group or others have access to it; run chmod 0600 on it",
            ));
        }
        Ok(())
    }

    /// What the first four fields of a line must match.
    fn fields(&self, host: usize, login: &Config) -> io::Result<[String; 4]> {
        let Written { name, port } = &self.hosts[host];
        let name = match name == hosts::default_host() {
            true => "localhost",
            false => name,
        };
        // The driver and the server fill in the same defaults.
        let user = match login.get_user() {
            Some(user) => user.to_owned(),
            None => whoami::username()?,
        };
        let database = login.get_dbname().unwrap_or(&user).to_owned();
        Ok([name.to_owned(), port.to_string(), database, user])
    }
}

impl Finding {
    fn none(note: String) -> Self {
        Self {
            password: None,
            note: Some(note),
        }
    }
}

/// The rest of the line, if its first field is `*` or `wanted`. A comment matches no host.
///
/// It follows `wanted` instead of splitting at colons, as libpq does, so `::1` needs no escapes.
fn skip_field<'a>(line: &'a [u8], wanted: &str) -> Option<&'a [u8]> {
    let spelt_out = || {
        let rest = wanted.bytes().try_fold(line, |rest, wanted| match rest {
            [b'\\', byte, rest @ ..] | [byte, rest @ ..] => (*byte == wanted).then_some(rest),
            [] => None,
        })?;
        rest.strip_prefix(b":")
    };
    line.strip_prefix(b"*:").or_else(spelt_out)
}

/// The field up to the first colon that is not escaped.
fn password(mut field: &[u8]) -> Vec<u8> {
    let mut password = Vec::new();
    loop {
        match field {
            [] | [b':', ..] => return password,
            [b'\\', byte, rest @ ..] | [byte, rest @ ..] => {
                password.push(*byte);
                field = rest;
            }
        }
    }
}
