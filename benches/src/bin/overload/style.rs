//! The pools that are compared, each with a way to give up on a call.

use std::fmt;

use bench::peer::Kind;
use clap::ValueEnum;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Style {
    ScopeTimeout,
    Execute,
    Get,
    AcquireTimeout,
    Deadpool,
    Bb8,
    Sqlx,
}

impl Style {
    /// `None` for mendpool.
    pub fn peer(self) -> Option<Kind> {
        match self {
            Self::ScopeTimeout | Self::Execute | Self::Get | Self::AcquireTimeout => None,
            Self::Deadpool => Some(Kind::Deadpool),
            Self::Bb8 => Some(Kind::Bb8),
            Self::Sqlx => Some(Kind::Sqlx),
        }
    }
}

/// The name on the command line.
impl fmt::Display for Style {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}
