//! The section of `pg_service.conf` that `service` names.

use std::path::{Path, PathBuf};

use super::{Params, Variables, files, keys};
use crate::Error;

/// libpq's default is fixed when it is built. This is Debian's and Ubuntu's.
const SYSTEM_DIRECTORY: &str = "/etc/postgresql-common";

/// Gives `params` the service's value for each key that it lacks.
pub(super) fn fill_gaps(params: &mut Params, variables: &impl Variables) -> Result<(), Error> {
    let Some(service) = params.get("service").map(str::to_owned) else {
        return Ok(());
    };
    let users_file = match variables("PGSERVICEFILE")? {
        Some(path) => Some(PathBuf::from(path)),
        None => files::home()
            .map(|home| home.join(".pg_service.conf"))
            .filter(|path| path.exists()),
    };
    let directory = variables("PGSYSCONFDIR")?.unwrap_or_else(|| SYSTEM_DIRECTORY.into());
    let systems_file = Some(Path::new(&directory).join("pg_service.conf"));
    let paths = [users_file, systems_file.filter(|path| path.exists())];

    let mut searched = Vec::new();
    for path in paths.into_iter().flatten() {
        if let Some(section) = section(&path, &service)? {
            return section.iter().try_for_each(|(number, line)| {
                fill_gap(params, line, format!("line {number} of {}", path.display()))
            });
        }
        searched.push(path.display().to_string());
    }
    let problem = match searched.is_empty() {
        true => "needs a service file: ~/.pg_service.conf, or one named in PGSERVICEFILE".into(),
        false => format!("names no section of {}", searched.join(" or ")),
    };
    Err(params.invalid("service", problem))
}

type Lines = Vec<(usize, Vec<u8>)>;

/// The settings under the first `[service]`. As in libpq, mistakes in other sections do not matter.
fn section(path: &Path, service: &str) -> Result<Option<Lines>, Error> {
    let lines = files::read_lines(path).map_err(|error| {
        // A path that does not exist is not shown: it may be the file's text, with its passwords.
        let name = match path.exists() {
            true => path.display().to_string(),
            false => "in PGSERVICEFILE".into(),
        };
        Error::config(format!("cannot read the service file {name}: {error}"))
    })?;
    let header = format!("[{service}]");
    let mut lines = (lines.into_iter())
        .map(|(number, line)| (number, line.trim_ascii().to_vec()))
        .filter(|(_, line)| !line.is_empty() && !line.starts_with(b"#"));
    let found = lines.any(|(_, line)| line.starts_with(header.as_bytes()));
    let section = lines.take_while(|(_, line)| !line.starts_with(b"["));
    Ok(found.then(|| section.collect()))
}

fn fill_gap(params: &mut Params, line: &[u8], origin: String) -> Result<(), Error> {
    let invalid = |problem| Error::config(format!("{origin} {problem}"));
    let line = str::from_utf8(line).map_err(|_| invalid("is not UTF-8"))?;
    if line.starts_with("ldap") {
        return Err(invalid("asks for an LDAP look-up, which is not supported"));
    }
    let (name, value) = (line.split_once('=')).ok_or_else(|| invalid("is not key=value"))?;
    match keys::find(name) {
        Some("service") => Err(invalid("names a service within a service")),
        Some(key) => params.fill_gap(key, value, origin),
        None if keys::find(name.trim()).is_some() => Err(invalid("has a blank before its =")),
        None => Err(invalid("has an unknown key")),
    }
}
