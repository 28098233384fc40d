//! The kinds of app that are compared.

use std::fmt;

use bench::peer::Kind;
use clap::ValueEnum;

use crate::way::Way;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Style {
    ExactlyOnce,
    BorrowedOnce,
    Mendpool,
    DeadpoolTuned,
}

impl Style {
    pub fn kind(self) -> Kind {
        match self {
            Self::ExactlyOnce | Self::BorrowedOnce | Self::Mendpool => Kind::Mendpool,
            Self::DeadpoolTuned => Kind::DeadpoolTuned,
        }
    }

    pub fn ways(self) -> &'static [Way] {
        match self {
            Self::ExactlyOnce => &[Way::ExecuteOnce, Way::TransactionOnce],
            Self::BorrowedOnce => &[Way::BorrowedOnce],
            Self::Mendpool => &[Way::Execute, Way::Transaction, Way::Borrowed],
            Self::DeadpoolTuned => &[Way::Borrowed],
        }
    }
}

/// The name on the command line.
impl fmt::Display for Style {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}
