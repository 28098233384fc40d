//! The follow-ups that the state leaves. No lock is held here, so the app's code may run.

use std::sync::Weak;

use tokio_postgres::error::SqlState;

use super::state::FollowUp;
use super::{News, Session};
use crate::pool::Writes;
use crate::postgres::meaning::{Facts, Response, decide};
use crate::postgres::wire::{ServerError, Trouble};
use crate::shield::{debug, info, shield};
use crate::verdict::{Action, reason};

impl Session {
    pub(super) fn run(&self, follow_up: FollowUp) {
        match follow_up {
            FollowUp::Respond(trouble) => self.respond(&trouble),
            FollowUp::ReadOnlyChanged(now) => match (self.server().read_only, now) {
                (false, true) => self.carry_out(Response::AskRole),
                // Promoted in place. A new connection learns its role afresh.
                (true, false) => {
                    self.link.doom(reason::ROLE_CHANGE);
                    self.link.note(Writes::Possible);
                }
                _ => {}
            },
            FollowUp::Doom(reason) => self.link.doom(reason),
            FollowUp::ForgetStatements => self.forget_statements(),
            FollowUp::SchemaChanged { committed: false } => self.clear_caches(),
            FollowUp::SchemaChanged { committed: true } => {
                debug!(
                    pool = self.config().name,
                    "the schema changed: clearing every cache"
                );
                self.tell(News::SchemaChanged);
            }
            FollowUp::WeighCache => self.weigh_cache(),
            FollowUp::CommitModeSet => self.tell(News::CommitModeSet),
        }
    }

    /// What a decision needs to know about this connection.
    pub(super) fn facts<'a>(&self, trouble: Option<&'a Trouble>) -> Facts<'a> {
        Facts {
            writable: !self.server().read_only,
            ..Facts::of(trouble)
        }
    }

    fn respond(&self, trouble: &Trouble) {
        let response = decide(&self.facts(Some(trouble))).response;
        let Some(error) = trouble.server_error() else {
            return self.carry_out(response);
        };
        if error.is_fatal() {
            info!(pool = self.config().name, %error, "the server ended a session");
        }
        if response == Response::ClearCaches
            && *error.code() == SqlState::INVALID_SQL_STATEMENT_NAME
        {
            self.lose_statements();
        }
        self.carry_out(self.overridden(error, response).unwrap_or(response));
    }

    fn overridden(&self, error: &ServerError, ours: Response) -> Option<Response> {
        let classify = self.options.classify.as_ref()?;
        Some(match (shield(|| classify(error))??, ours) {
            (Action::Keep, _) if error.is_fatal() => Response::Doom("fatal_error"),
            // Nothing that the connection says from here on could be believed.
            (Action::Keep, Response::Doom(_)) => ours,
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
            Response::Doom(reason) => self.link.doom(reason),
            Response::AskRole => {
                self.update(|state| state.doubt_role());
                self.link.report(Action::Keep, "");
            }
            Response::SeekWritable => {
                self.link.note(Writes::Refused);
                self.tell(News::WriteRefused);
            }
            Response::ClearCaches => {
                info!(
                    pool = self.config().name,
                    "a statement is stale: clearing every cache"
                );
                self.tell(News::StatementIsStale);
            }
        }
    }

    pub(super) fn tell(&self, news: News) {
        if let Some(overseer) = self.overseer.get().and_then(Weak::upgrade) {
            overseer.hear(news);
        }
    }
}
