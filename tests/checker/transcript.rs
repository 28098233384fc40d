//! What the caller of one call saw and was told.

use std::collections::BTreeMap;
use std::error::Error as StdError;
use std::fmt;
use std::ops::Range;

use mendpool::{Error, ErrorKind, Outcome};
use tokio_postgres::Row;
use tokio_postgres::types::{FromSql, Kind, Type};

use crate::program::Step;

/// Each statement and each step has a number: those inside a step first, then the step itself.
pub fn numbers_taken(step: &Step) -> i64 {
    step.children().iter().map(numbers_taken).sum::<i64>() + step.sql().len().max(1) as i64
}

/// Each of `steps` with its numbers, if they start at `first`.
pub fn numbered(steps: &[Step], first: i64) -> impl Iterator<Item = (&Step, Range<i64>)> {
    steps.iter().scan(first, |next, step| {
        let start = std::mem::replace(next, *next + numbers_taken(step));
        Some((step, start..*next))
    })
}

#[derive(Clone, Debug, Default)]
pub struct Transcript {
    pub attempts: usize,
    /// Those of the last attempt, by each step's last number.
    pub replies: BTreeMap<i64, (Step, Reply)>,
    /// The writes that any attempt has begun, by their numbers.
    pub writes: BTreeMap<i64, Write>,
    /// The errors of statements that were acted on by themselves, as `?` makes them.
    pub errors: Vec<(Step, Error)>,
    /// Whether some attempt got through all its steps, so that the pool may have sent `COMMIT`.
    pub has_finished_work: bool,
    /// `None` if the future was dropped.
    pub result: Option<Result<(), Error>>,
}

#[derive(Clone, Debug)]
pub struct Write {
    pub step: Step,
    pub rows: usize,
    /// `Ok` counts as `Applied`, and no word at all as `Unknown`.
    pub told: Outcome,
}

impl Transcript {
    pub fn has_failed_step(&self) -> bool {
        self.replies.values().any(|(_, reply)| reply.is_err())
    }

    pub fn tell(&mut self, numbers: Range<i64>, outcome: Outcome) {
        for (_, write) in self.writes.range_mut(numbers) {
            write.told = outcome;
        }
    }
}

#[derive(Clone, PartialEq)]
pub enum Reply {
    Ok(Vec<String>),
    Err {
        code: Option<String>,
        message: String,
    },
}

impl Reply {
    pub fn of_error(error: &(dyn StdError + 'static)) -> Self {
        let (own, driver) = (error.downcast_ref(), error.downcast_ref());
        let db_error = driver.and_then(tokio_postgres::Error::as_db_error);
        let code = own
            .and_then(Error::code)
            .or(db_error.map(|error| error.code()));
        Self::Err {
            code: code.map(|code| code.code().into()),
            message: db_error.map_or(error.to_string(), |error| error.message().into()),
        }
    }

    pub fn of_result(result: &Result<(), Error>) -> Self {
        result
            .as_ref()
            .map_or_else(|error| Self::of_error(error), |()| Self::Ok(Vec::new()))
    }

    pub fn is_err(&self) -> bool {
        matches!(self, Self::Err { .. })
    }

    pub fn code(&self) -> Option<&str> {
        match self {
            Self::Ok(_) => None,
            Self::Err { code, .. } => code.as_deref(),
        }
    }

    /// Only the server's errors can be told apart.
    pub fn matches(&self, expected: &Self) -> bool {
        match expected {
            Self::Ok(_) => self == expected,
            Self::Err { code, .. } => {
                self.is_err() && (code.is_none() || self.code() == code.as_deref())
            }
        }
    }
}

impl fmt::Debug for Reply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ok(rows) => write!(f, "Ok({:.200})", rows.join("; ")),
            Self::Err { code, message } => write!(f, "Err({code:?}, {message})"),
        }
    }
}

/// The reference's error, where the driver says `Ok` of work that is not stored.
pub fn not_stored() -> Error {
    Error::from(ErrorKind::Statement).with_outcome(Outcome::NotApplied)
}

/// All that a caller could read from a row: each column's name, type and bytes.
pub fn describe(row: Row) -> String {
    let columns = row.columns().iter().enumerate().map(|(index, column)| {
        let ty = column.type_();
        let parts = match ty.kind() {
            Kind::Composite(fields) => fields.iter().map(|field| field.name()).collect(),
            Kind::Enum(labels) => labels.iter().map(String::as_str).collect(),
            _ => vec![],
        };
        let value = row
            .get::<_, Option<Raw>>(index)
            .map(|raw| raw.0.escape_ascii().to_string());
        let (name, ty, parts) = (column.name(), ty.name(), parts.join(" "));
        format!(
            "{name} {ty}({parts}) = {}",
            value.as_deref().unwrap_or("NULL")
        )
    });
    columns.collect::<Vec<_>>().join(", ")
}

struct Raw<'a>(&'a [u8]);

impl<'a> FromSql<'a> for Raw<'a> {
    fn from_sql(_: &Type, raw: &'a [u8]) -> Result<Self, Box<dyn StdError + Sync + Send>> {
        Ok(Self(raw))
    }

    fn accepts(_: &Type) -> bool {
        true
    }
}
