//! Faults that are found, and not yet fixed.

use mendpool::ErrorKind;

use crate::finding::Finding;
use crate::finding::Rule::*;
use crate::manual::code;
use crate::program::{Call, Fault, Method, Step, Term, Way};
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
    // These wait for outcomes and terms that are enforced on the wire.
    Known {
        name: "a_cancelled_commit_is_not_applied",
        covers: |found, call| {
            let is_cancelled = found.seen.fault == Some(Fault::Cancel) || call.has_tight_timeout();
            let mut replies = found.seen.got.replies.values();
            found.rule == NotMisreported
                && is_cancelled
                && (!call.is_enclosed() || found.seen.got.has_finished_work)
                && (replies.any(|(_, reply)| reply.code() == Some("57014"))
                    || found.seen.error().and_then(code) == Some("57014"))
        },
    },
    Known {
        name: "a_batch_that_committed_a_part_is_not_applied",
        covers: |found, call| {
            found.rule == NotMisreported
                && (call.way == Way::Get || found.seen.is_ok())
                && matches!(found.step, Some(Step::Batch(_)))
                && is_about(found, Sql::is_transaction_boundary)
        },
    },
    Known {
        name: "copy_is_ok_before_its_commit",
        covers: |found, call| {
            let may_fail_at_commit = found.step == Some(Step::Copy("orphans".into()))
                || found.seen.fault.is_some()
                || call.has_tight_timeout();
            is_wrong_copy(found) && !call.is_enclosed() && may_fail_at_commit
        },
    },
    Known {
        name: "copy_is_run_again_without_its_rows",
        covers: |found, _| is_wrong_copy(found) && found.seen.got.attempts > 1,
    },
    Known {
        name: "commit_of_a_failed_transaction_is_ok",
        covers: |found, call| {
            matches!(found.rule, NotLost | SameReply)
                && matches!(call.way, Way::Get | Way::Run)
                && call.has_step(|step| {
                    step.is_atomic()
                        && found
                            .step
                            .as_ref()
                            .is_some_and(|inner| step.all().contains(&inner))
                })
                && found.seen.got.has_failed_step()
        },
    },
    Known {
        name: "an_open_transaction_is_ok",
        covers: |found, call| {
            found.rule == SameReply
                && found.step.is_none()
                && found.seen.is_ok()
                && !call.is_enclosed()
                && call.has_sql(Sql::is_transaction_boundary)
        },
    },
    Known {
        name: "a_savepoint_undoes_a_joined_write",
        covers: |found, call| {
            matches!(found.rule, NotLost | SameReply)
                && matches!(
                    found.step,
                    None | Some(Step::Driver(..) | Step::Copy(_) | Step::Atomic(_))
                )
                && found.seen.got.has_failed_step()
                && call.has_step(|step| {
                    matches!(step, Step::Join(_)) && step.all().into_iter().any(Step::is_atomic)
                })
        },
    },
    Known {
        name: "transaction_control_leaves_the_terms",
        covers: |found, call| {
            matches!(found.rule, SameRows | SameReply | NotLost)
                && call.is_enclosed()
                && call.has_sql(Sql::is_transaction_boundary)
        },
    },
    Known {
        name: "the_drivers_error_in_a_transaction_is_unknown",
        covers: |found, call| {
            let Some(error) = found.seen.error() else {
                return false;
            };
            let is_vague = match error.kind() {
                ErrorKind::Statement => error
                    .as_db_error()
                    .is_none_or(|error| error.where_().is_some()),
                // The pool ends a connection on which a COPY has failed.
                _ => found.seen.got.has_refused_copy(),
            };
            found.rule == NoNeedlessUnknown
                && call.is_enclosed()
                && found.seen.got.has_drivers_error
                && is_vague
        },
    },
    Known {
        name: "notify_is_lost_in_a_read_only_scope",
        covers: |found, call| {
            found.rule == NotLost && call.is_read_only() && is_about(found, Sql::needs_primary)
        },
    },
    Known {
        name: "a_role_and_exactly_once_break_a_deferred_check",
        covers: |found, call| {
            found.rule == SameReply
                && call.has(Term::ExactlyOnce)
                && call.sets("role")
                && found.seen.error().and_then(code) == Some("23514")
                && call.has_sql(|sql| sql.0.contains("transfers"))
        },
    },
    Known {
        name: "a_proxys_error_for_a_setting_is_unknown",
        covers: |found, call| {
            found.rule == NoNeedlessUnknown
                && found.seen.fault == Some(Fault::ProxyError)
                && call.has(Term::ExactlyOnce)
                && call.has_term(|term| matches!(term, Term::Set(..)))
        },
    },
    Known {
        name: "a_wrong_row_count_in_a_transaction_is_not_applied",
        covers: |found, call| {
            found.rule == NotMisreported
                && call.way == Way::ScopeTransaction
                && matches!(
                    found.step,
                    Some(Step::Own(Method::QueryOne | Method::QueryOpt, _))
                )
                && found.seen.is_ok()
        },
    },
    Known {
        name: "exactly_once_fails_a_read_only_transaction",
        covers: |found, call| {
            found.rule == SameReply
                && call.has(Term::ExactlyOnce)
                && found.seen.error().and_then(code) == Some("25006")
                && call.has_sql(|sql| sql.0 == "SET TRANSACTION READ ONLY")
        },
    },
    Known {
        name: "exactly_once_fails_after_deallocate_all",
        covers: |found, call| {
            let deallocates = |call: &Call| {
                call.has(Term::ExactlyOnce) && call.has_sql(|sql| sql.0 == "DEALLOCATE ALL")
            };
            match found.rule {
                SameReply => {
                    deallocates(call) && found.seen.error().and_then(code) == Some("26000")
                }
                // PgBouncer hangs up instead, so the call is repeated until its time is up.
                NothingLeft => {
                    found.what.contains("hangs")
                        && found.seen.is_pooled()
                        && found.seen.program.calls().any(deallocates)
                }
                _ => false,
            }
        },
    },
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

fn is_wrong_copy(found: &Finding) -> bool {
    matches!(found.rule, NotLost | SameReply) && matches!(found.step, Some(Step::Copy(_)))
}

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
