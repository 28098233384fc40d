//! Keeping the server's DETAIL, which can hold users' values, out of what is printed.
//!
//! It goes by the text, since any error may quote a server's.

use std::error::Error as StdError;

use super::Source;

const DETAIL: &str = "\nDETAIL: ";

/// An error and its causes on one line: a driver's own message may be no more than "db error".
pub(crate) fn describe(error: &(dyn StdError + 'static)) -> String {
    let mut text = String::new();
    for cause in chain(error).map(|cause| one_line(&cause.to_string())) {
        if text.is_empty() {
            text = cause;
        } else if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    text
}

pub(super) fn one_line(text: &str) -> String {
    let shown = text.split(DETAIL).next().unwrap_or_default();
    shown.replace(char::is_control, " ")
}

/// What can stand for `error` in a chain of sources, which reporters such as anyhow print whole.
pub(super) fn printable(error: &Source) -> Option<Source> {
    if !chain(&**error).any(|cause| cause.to_string().contains(DETAIL)) {
        return Some(error.clone());
    }
    #[cfg(feature = "postgres")]
    if let Some(error) = error.downcast_ref::<tokio_postgres::Error>() {
        return Some(std::sync::Arc::new(without_detail(error.as_db_error()?)?));
    }
    None
}

/// An error and its causes.
pub(crate) fn chain<'a>(
    error: &'a (dyn StdError + 'static),
) -> impl Iterator<Item = &'a (dyn StdError + 'static)> {
    std::iter::successors(Some(error), |&cause| cause.source())
}

/// Apps downcast the source to the driver's error, to read its code or its constraint.
#[cfg(feature = "postgres")]
fn without_detail(error: &tokio_postgres::error::DbError) -> Option<tokio_postgres::Error> {
    let severity = error.parsed_severity().map(|severity| severity.to_string());
    let line = error.line().map(|line| line.to_string());
    let fields = [
        ('S', Some(error.severity())),
        ('V', severity.as_deref()),
        ('C', Some(error.code().code())),
        ('M', error.message().split(DETAIL).next()),
        ('H', error.hint()),
        ('s', error.schema()),
        ('t', error.table()),
        ('c', error.column()),
        ('d', error.datatype()),
        ('n', error.constraint()),
        ('F', error.file()),
        ('L', line.as_deref()),
        ('R', error.routine()),
    ];
    let body: String = (fields.into_iter())
        .filter_map(|(tag, value)| Some(format!("{tag}{}\0", value?)))
        .collect();
    let length = u32::try_from(body.len() + 5).ok()?.to_be_bytes();
    let frame = [b"E", &length[..], body.as_bytes(), b"\0"].concat();
    futures_util::FutureExt::now_or_never(driver_error(&frame))
}

/// Only the driver can make one, so it is given the frame of an `error` as the answer to a login. With
/// no frame, it says that the connection is closed.
#[cfg(feature = "postgres")]
pub(crate) async fn driver_error(error: &[u8]) -> tokio_postgres::Error {
    let server = tokio::io::join(error, Vec::new());
    let mut login = tokio_postgres::Config::new();
    let refused = login.user("-").connect_raw(server, tokio_postgres::NoTls);
    refused
        .await
        .err()
        .expect("no login succeeds on an error alone")
}
