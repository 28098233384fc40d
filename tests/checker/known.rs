//! Faults that are found, and not yet fixed.

use crate::finding::Finding;
use crate::program::Call;

pub struct Known {
    /// That of a file in `programs/` which shows the fault. When it passes, delete this entry.
    pub name: &'static str,
    /// Keep it narrow: whatever it covers, the checker cannot report.
    covers: fn(&Finding, &Call) -> bool,
}

pub fn find(found: &Finding) -> Option<&'static Known> {
    let mut all = KNOWN.iter();
    all.find(|known| (known.covers)(found, &found.seen.call))
}

pub const KNOWN: &[Known] = &[];
