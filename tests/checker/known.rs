//! Faults that are found, and not yet fixed.

use crate::finding::Finding;
use crate::finding::Rule::*;
use crate::program::{Call, Step, Way};
use crate::sql::Sql;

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

pub const KNOWN: &[Known] = &[
    // These wait for cached statements that give the answers of fresh ones.
    Known {
        name: "a_plan_keeps_another_tenant",
        covers: |found, _| {
            found.rule == SameReply && is_about(found, |sql| sql.0 == "TABLE letters")
        },
    },
    Known {
        name: "a_plan_keeps_another_time_zone",
        covers: |found, _| {
            found.rule == SameReply
                && is_about(found, |sql| sql.starts_with(&["SELECT timestamptz"]))
        },
    },
    Known {
        name: "a_pooler_keeps_a_parameter_type",
        covers: |found, _| {
            // The bytes of a float are taken for an integer, or the other way round.
            let is_garbled = found.what.contains("e+18") || found.what.contains("e-323");
            has_stale_parameter(found) && found.seen.is_pooled() && is_garbled
        },
    },
    Known {
        name: "a_statement_keeps_a_parameter_type",
        covers: |found, _| has_stale_parameter(found),
    },
    Known {
        name: "a_savepoint_hides_a_stale_statement",
        covers: |found, call| {
            let mut replies = found.seen.got.replies.values();
            found.rule == SameReply
                && found.seen.is_after("ALTER")
                && call.has_step(|step| matches!(step, Step::Ignore(_)))
                && replies.any(|(step, reply)| {
                    Some(step) == found.step.as_ref() && reply.code() == Some("0A000")
                })
        },
    },
    Known {
        name: "a_statement_keeps_an_altered_type",
        covers: |found, _| {
            found.rule == SameReply
                && found.seen.is_after("ALTER TYPE")
                && is_about(found, |sql| sql.0.contains("people"))
        },
    },
];

fn has_stale_parameter(found: &Finding) -> bool {
    let retyped = [
        ("{time}", "timestamptz"),
        ("{number}", "float8"),
        ("{name}", "citext"),
    ];
    matches!(found.rule, SameRows | SameReply)
        && (retyped.iter()).any(|(parameter, ty)| {
            found.seen.is_after(ty) && is_about(found, |sql| sql.0.contains(parameter))
        })
}

/// The step that the finding names, or else the call's only one.
fn is_about(found: &Finding, test: impl Fn(&Sql) -> bool) -> bool {
    let call = &found.seen.call;
    let only = call.steps.first().filter(|_| call.way == Way::Statement);
    (found.step.as_ref().or(only)).is_some_and(|step| step.sql().iter().any(test))
}
