//! The follow-ups that the state leaves. No lock is held here, so the app's code may run.

use std::sync::Weak;

use super::state::FollowUp;
use super::{Session, SessionEvent};
use crate::pool::Writes;
use crate::postgres::protocol::{Facts, Response, ServerError, WireError, decide};
use crate::shield::{debug, info, shield, warn};
use crate::verdict::{Action, reason};

impl Session {
    pub(super) fn run(&self, follow_up: FollowUp) {
        match follow_up {
            FollowUp::Respond(wire_error) => self.respond(&wire_error),
            FollowUp::ReadOnlyChanged(now) => match (self.server().read_only, now) {
                (false, true) => self.carry_out(Response::AskRole),
                // Promoted in place. A new connection learns its role afresh.
                (true, false) => {
                    self.link.mark_for_close(reason::ROLE_CHANGE);
                    self.link.note(Writes::Possible);
                }
                _ => {}
            },
            FollowUp::MarkForClose(reason) => self.link.mark_for_close(reason),
            FollowUp::Stale => self.carry_out(Response::ClearCaches),
            FollowUp::SchemaChanged { committed: false } => self.clear_caches(),
            FollowUp::SchemaChanged { committed: true } => {
                debug!(
                    pool = self.config().name,
                    "the schema changed: clearing every cache"
                );
                self.tell(SessionEvent::SchemaChanged);
            }
            FollowUp::CopyFailed if self.server().shares_backend() => {
                self.link.mark_for_close("copy_failed");
            }
            FollowUp::CopyFailed => {}
            FollowUp::Provide(need) => self.provide(need),
            FollowUp::Drop(services) => drop(services),
            FollowUp::Answer(check, answer) => _ = check.send_replace(Some(answer)),
            FollowUp::DropUnused(texts) => self.drop_unused_statements(&texts),
            FollowUp::WeighCache => self.weigh_cache(),
            FollowUp::CommitModeSet => self.tell(SessionEvent::CommitModeSet),
        }
    }

    /// What a decision needs to know about this connection.
    pub(super) fn facts<'a>(&self, wire_error: Option<&'a WireError>) -> Facts<'a> {
        Facts {
            writable: !self.server().read_only,
            ..Facts::of(wire_error)
        }
    }

    fn respond(&self, wire_error: &WireError) {
        let response = decide(&self.facts(Some(wire_error))).response;
        let Some(error) = wire_error.server_error() else {
            return self.carry_out(response);
        };
        if error.is_fatal() {
            info!(pool = self.config().name, %error, "the server ended a session");
        }
        if let WireError::Uncleaned(_) = wire_error {
            let (pool, reason) = (&self.config().name, "cleaning_failed");
            warn!(pool, reason, %error, "cannot tidy a connection");
            return self.carry_out(response);
        }
        self.carry_out(self.overridden(error, response).unwrap_or(response));
    }

    fn overridden(&self, error: &ServerError, ours: Response) -> Option<Response> {
        let classify = self.options.classify.as_ref()?;
        Some(match (shield(|| classify(error))??, ours) {
            (Action::Keep, _) if error.is_fatal() => Response::MarkForClose("fatal_error"),
            // Nothing that the connection says from here on could be believed.
            (Action::Keep, Response::MarkForClose(_)) => ours,
            (Action::Keep, _) => Response::Nothing,
            (action, _) => {
                if ours == Response::AskRole {
                    self.update(|state| state.resolve_role(true));
                }
                Response::Report(action, "custom")
            }
        })
    }

    fn carry_out(&self, response: Response) {
        match response {
            Response::Nothing => {}
            Response::Report(action, reason) => self.link.report(action, reason),
            Response::MarkForClose(reason) => self.link.mark_for_close(reason),
            Response::AskRole => {
                self.update(|state| state.doubt_role());
                self.link.report(Action::Keep, "");
            }
            Response::SeekWritable => {
                self.link.note(Writes::Refused);
                self.tell(SessionEvent::WriteRefused);
            }
            Response::ClearCaches => {
                info!(
                    pool = self.config().name,
                    "a statement is stale: clearing every cache"
                );
                self.tell(SessionEvent::SchemaChanged);
            }
        }
    }

    pub(super) fn tell(&self, event: SessionEvent) {
        if let Some(event_sink) = self.event_sink.get().and_then(Weak::upgrade) {
            event_sink.hear(event);
        }
    }
}
