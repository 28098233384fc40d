//! The decision for each row of the manual's table.

use super::Work::{Several, Single};
use super::*;
use crate::postgres::protocol::RequestOutcome::{self, *};

const MANUAL: &str = include_str!("../../../../docs/retries.md");

fn error(severity: &str, code: &str, routine: &str) -> Option<WireError> {
    Some(WireError::Error {
        error: ServerError::new(severity, code, "", routine, true),
        rebinding: routine == "RevalidateCachedQuery",
    })
}

/// The last two cells of a row.
fn cells(decision: Decision) -> String {
    let limit = decision
        .verdict
        .reruns
        .map(|most| format!("at most {most}"));
    let repeated = match (decision.verdict.effect, limit) {
        _ if decision.verdict.reruns == Some(0) => "no".to_owned(),
        (Effect::Failed, _) => "no".to_owned(),
        (Effect::Unknown, None) => "if idempotent".to_owned(),
        (Effect::Unknown, Some(limit)) => format!("if idempotent, {limit}"),
        (_, limit) => limit.unwrap_or("yes".to_owned()),
    };
    format!("| `{:?}` | {repeated} |", decision.outcome)
}

#[test]
fn every_row_of_the_manual_holds() {
    let lost = || {
        Some(WireError::Lost {
            outstanding: true,
            forewarned: false,
        })
    };
    let refusal = |code| error("ERROR", code, "somewhere");
    let fatal = |code| error("FATAL", code, "somewhere");
    let by_proxy = || error("ERROR", "XX000", "");
    #[rustfmt::skip]
    let cases: &[(&str, Work, &[RequestOutcome], Option<WireError>)] = &[
        ("lost before the statement",    Single,  &[],                      lost()),
        ("lost in a transaction",        Several, &[Uncommitted, Uncommitted],            lost()),
        ("lost in a transaction",        Several, &[Uncommitted, Uncommitted],            fatal("57P01")),
        ("lost in a transaction",        Several, &[Uncommitted],                  Some(WireError::Aborted)),
        ("idle_session_timeout",         Single,  &[Uncommitted],               fatal("57P05")),
        ("has turned read-only",         Single,  &[RolledBack],            refusal("25006")),
        ("cleaning in front",            Single,  &[],                      Some(WireError::Uncleaned(ServerError::new("ERROR", "57014", "", "somewhere", true)))),
        ("was stale",                    Single,  &[Uncommitted],               error("ERROR", "0A000", "RevalidateCachedQuery")),
        ("Serialization failure",        Several, &[Uncommitted, RolledBack],      refusal("40001")),
        ("Serialization failure",        Several, &[Uncommitted, Uncommitted],         refusal("40P01")),
        ("on a time limit",              Several, &[Uncommitted, Uncommitted],         fatal("25P03")),
        ("on a time limit",              Several, &[Uncommitted],                  fatal("25P04")),
        ("of its own in a transaction",  Several, &[Uncommitted, Uncommitted],            by_proxy()),
        ("serving read-only",            Single,  &[RolledBack],            refusal("25006")),
        ("Any other error",              Single,  &[RolledBack],            refusal("23505")),
        ("Any other error",              Single,  &[RolledBack],            refusal("0A000")),
        ("or to COMMIT was lost",        Single,  &[Unknown],               lost()),
        ("or to COMMIT was lost",        Several, &[Uncommitted, Unknown],         fatal("57P01")),
        ("or to COMMIT was lost",        Several, &[Uncommitted, Unknown],         refusal("40003")),
        ("in place of that reply",       Single,  &[Unknown],               by_proxy()),
        ("synchronous standby",          Single,  &[Unknown],               Some(WireError::Unreplicated)),
        ("CONCURRENTLY",                 Single,  &[Unknown],               refusal("40001")),
        ("committed by itself",          Several, &[Committed, Uncommitted],    refusal("40001")),
        ("committed by itself",          Several, &[Committed],             None),
        ("wrong number of rows",         Single,  &[Committed],             None),
        ("wrong number of rows",         Single,  &[Committed],             fatal("57P01")),
    ];
    let table = MANUAL
        .lines()
        .skip_while(|line| !line.starts_with("| What happened"));
    let mut checked = 0;
    for row in table.skip(2).take_while(|line| line.starts_with('|')) {
        let of_row = || cases.iter().filter(|(words, ..)| row.contains(words));
        assert!(of_row().count() > 0, "no case for {row}");
        for (words, work, outcomes, error) in of_row() {
            let decision = decide(&Facts {
                work: *work,
                outcomes: Some(
                    outcomes
                        .iter()
                        .copied()
                        .fold(Outcomes::default(), Outcomes::and),
                ),
                writable: *words != "serving read-only",
                ..Facts::of(error.as_ref())
            });
            assert!(row.ends_with(&cells(decision)), "{row}: {decision:?}");
            checked += 1;
        }
    }
    assert_eq!(checked, cases.len());
}

#[test]
fn only_a_refused_write_casts_doubt_on_the_role() {
    for (code, routine, writable, response) in [
        ("25006", "PreventCommandIfReadOnly", true, Response::AskRole),
        (
            "25006",
            "PreventCommandIfReadOnly",
            false,
            Response::SeekWritable,
        ),
        (
            "0A000",
            "call_bool_check_hook",
            false,
            Response::SeekWritable,
        ),
        (
            "0A000",
            "RangeVarGetRelidExtended",
            false,
            Response::Nothing,
        ),
        ("25006", "", true, Response::MarkForClose("proxy_error")),
    ] {
        let error = error("ERROR", code, routine);
        let facts = Facts {
            writable,
            ..Facts::of(error.as_ref())
        };
        assert_eq!(decide(&facts).response, response, "{code} {routine}");
    }
}

#[test]
fn cockroachdb_names_other_routines_for_a_stale_plan() {
    for routine in ["execBind", "runExecBuilder"] {
        let error = error("ERROR", "0A000", routine);
        let decision = decide(&Facts::of(error.as_ref()));
        assert_eq!(decision.response, Response::ClearCaches);
    }
}
