//! What the writer of each number was told, and whether the database agrees.

/// What a caller learned about its write.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Told {
    /// The call was cancelled or never ended. The number may be stored.
    Nothing,
    /// Success. The number must be stored.
    Acknowledged,
    /// An error that says the write took effect. The number must be stored.
    Applied,
    /// An error that says the write took no effect. The number must not be stored.
    NotApplied,
    /// An error that warns of an unknown outcome. The number may be stored.
    Unknown,
    /// An error that leaves the outcome open, but looks like a plain failure. Callers take it for
    /// one, so the number must not be stored.
    Failed,
}

impl Told {
    /// What a careful user of the bare driver would conclude.
    pub fn by_driver(error: &tokio_postgres::Error) -> Self {
        match error.as_db_error() {
            Some(refusal) if refusal.severity() == "ERROR" => Self::NotApplied,
            _ => Self::Unknown,
        }
    }
}

/// What a `mendpool::Error` tells its caller. A macro, because the kit does not depend on
/// `mendpool`: a release's kit must also build beside a later library.
#[macro_export]
macro_rules! told_by {
    ($error:ident) => {
        match ($error.outcome(), $error.kind()) {
            (mendpool::Outcome::NotApplied, _) => $crate::Told::NotApplied,
            (mendpool::Outcome::Applied, _) => $crate::Told::Applied,
            (_, mendpool::ErrorKind::OutcomeUnknown) => $crate::Told::Unknown,
            _ => $crate::Told::Failed,
        }
    };
}

/// A ledger, held against the stored numbers.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Audit {
    pub acknowledged: usize,
    pub applied: usize,
    pub not_applied: usize,
    /// [`Told::Unknown`] and [`Told::Failed`].
    pub unknown: usize,
    pub unknown_stored: usize,
    pub unanswered: usize,
    /// Not stored, though the caller was told so.
    pub lost: Vec<i64>,
    /// Stored more than once.
    pub doubled: Vec<i64>,
    /// Stored, though the caller was led to believe otherwise.
    pub misreported: Vec<i64>,
    /// Stored, but never handed out.
    pub strays: Vec<i64>,
}

impl Audit {
    pub(crate) fn new(entries: &[Told], stored: &[i64]) -> Self {
        let mut audit = Audit::default();
        let mut copies = vec![0; entries.len()];
        for &number in stored {
            match usize::try_from(number).ok().and_then(|n| copies.get_mut(n)) {
                Some(count) => *count += 1,
                None => audit.strays.push(number),
            }
        }
        for (number, (&told, copies)) in (0..).zip(entries.iter().zip(copies)) {
            audit.add(number, told, copies);
        }
        audit
    }

    fn add(&mut self, number: i64, told: Told, copies: usize) {
        let is_stored = copies > 0;
        match told {
            Told::Nothing => self.unanswered += 1,
            Told::Acknowledged => self.acknowledged += 1,
            Told::Applied => self.applied += 1,
            Told::NotApplied => self.not_applied += 1,
            Told::Unknown | Told::Failed => {
                self.unknown += 1;
                self.unknown_stored += usize::from(is_stored);
            }
        }
        match told {
            Told::Acknowledged | Told::Applied if !is_stored => self.lost.push(number),
            Told::NotApplied | Told::Failed if is_stored => self.misreported.push(number),
            _ => {}
        }
        if copies > 1 {
            self.doubled.push(number);
        }
    }

    /// A line for each kind of mismatch, with its first few numbers. Empty if all is well.
    pub fn mismatches(&self) -> Vec<String> {
        let kinds = [
            ("lost", &self.lost),
            ("doubled", &self.doubled),
            ("misreported", &self.misreported),
            ("stored but never handed out", &self.strays),
        ];
        let found = kinds.iter().filter(|(_, numbers)| !numbers.is_empty());
        found
            .map(|(kind, numbers)| {
                let first = &numbers[..numbers.len().min(5)];
                format!("{} {kind}, such as {first:?}", numbers.len())
            })
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::Told::*;
    use super::*;

    /// The numbers 0 to 5, in this order.
    const ONE_OF_EACH: &[Told] = &[Acknowledged, Applied, NotApplied, Failed, Unknown, Nothing];

    #[test]
    fn an_open_outcome_may_go_either_way() {
        for (stored, unknown_stored) in [(&[0, 1][..], 0), (&[5, 4, 1, 0], 1)] {
            let audit = Audit::new(ONE_OF_EACH, stored);
            let expected = Audit {
                acknowledged: 1,
                applied: 1,
                not_applied: 1,
                unknown: 2,
                unknown_stored,
                unanswered: 1,
                ..Audit::default()
            };
            assert_eq!(audit, expected);
            assert!(audit.mismatches().is_empty());
        }
    }

    #[test]
    fn each_kind_of_mismatch_is_caught() {
        let cases: [(&[i64], &str); 7] = [
            (&[1], "1 lost, such as [0]"),
            (&[0], "1 lost, such as [1]"),
            (&[0, 1, 0], "1 doubled, such as [0]"),
            (&[0, 1, 4, 4, 5, 5], "2 doubled, such as [4, 5]"),
            (&[0, 1, 2], "1 misreported, such as [2]"),
            (&[0, 1, 3], "1 misreported, such as [3]"),
            (
                &[0, 1, -1, 6],
                "2 stored but never handed out, such as [-1, 6]",
            ),
        ];
        for (stored, mismatch) in cases {
            assert_eq!(Audit::new(ONE_OF_EACH, stored).mismatches(), [mismatch]);
        }
    }
}
