//! The pool's own questions to a server, any of which it can do without. They use the simple
//! protocol, which prepares nothing.

use tokio::sync::oneshot;
use tokio_postgres::{Client, Error};

use super::Session;
use super::state::State;
use crate::error::driver_error;
use crate::postgres::connection::TextRow;
use crate::postgres::protocol::{ServerError, is_of, is_serializable_on_standby};
use crate::postgres::queries::{FILLER, READ_COMMITTED};
use crate::shield::info;

/// Without this comment, pgpool-II may have a standby answer.
pub(crate) const TO_THE_PRIMARY: &str = "/*NO LOAD BALANCE*/";
/// A failed transaction, a conflict, a lack of resources, a lock, a time limit, an I/O error.
const PASSING: [&str; 6] = ["25", "40", "53", "55P03", "57", "58"];
/// A proxy's own error may be about anything, unless it says "not supported" or "not allowed".
const LASTING_FROM_A_PROXY: [&str; 3] = ["0A", "42", "55000"];

impl Session {
    /// Runs a simple query of the pool's own, without a loan's terms. The driver sees nothing of
    /// it, so it needs no client. The caller sets the deadline.
    async fn query(&self, sql: &str) -> Result<Vec<TextRow>, Error> {
        let (tell, reply) = oneshot::channel();
        let mut tell = Some(tell);
        while tell.is_some() && !self.has_ended() {
            self.wait_until(|state| state.machine.is_free()).await;
            self.update(|state| {
                if state.machine.is_free() {
                    state.queries.extend(tell.take());
                    state.machine.send_own_query(sql);
                }
            });
        }
        drop(tell);
        self.take_turn();
        match reply.await.unwrap_or(Err(Vec::new())) {
            Ok(rows) => Ok(TextRow::all_in(&rows)),
            Err(frame) => Err(driver_error(&frame).await),
        }
    }

    /// The same for its last row.
    pub async fn query_row(&self, sql: &str) -> Result<TextRow, Error> {
        Ok(self.query(sql).await?.pop().unwrap_or_default())
    }

    /// `None` if the question about `topic` is refused, now or lately. It fails only with the
    /// connection. The caller sets the deadline.
    async fn ask_about(&self, topic: &str, sql: &str) -> Result<Option<Vec<TextRow>>, Error> {
        let ask = async |level: &str| {
            let sql = [TO_THE_PRIMARY, " ", level, sql].concat();
            self.unless_refused(topic, self.query(&sql)).await
        };
        if !self.refused.needs_read_committed() {
            match ask("").await {
                Err(error) if error.as_db_error().is_some_and(is_serializable_on_standby) => {}
                answer => return answer,
            }
            self.refused.require_read_committed();
        }
        ask(READ_COMMITTED).await
    }

    /// The same for any `question`. It also fails on a standby at SERIALIZABLE, which is no refusal
    /// of this one.
    pub async fn unless_refused<T>(
        &self,
        topic: &str,
        question: impl Future<Output = Result<T, Error>>,
    ) -> Result<Option<T>, Error> {
        if self.is_refused(topic) {
            return Ok(None);
        }
        let error = match question.await {
            Ok(answer) => return Ok(Some(answer)),
            Err(error) => error,
        };
        let refusal = error.as_db_error().map(ServerError::from_driver);
        if !refusal.is_some_and(|refusal| self.note_refusal(topic, &refusal)) {
            return Err(error);
        }
        // An error comes ahead of the end of its reply, and nothing may be sent behind that.
        self.wait_until(State::is_at_rest).await;
        Ok(None)
    }

    /// Unlike the other questions, it goes as the unnamed statement. False if it is refused.
    pub async fn has_rows(&self, client: &Client, sql: &str) -> Result<bool, Error> {
        if self.refused.needs_read_committed() {
            return Ok(false);
        }
        let rows = self.unless_refused(sql, client.execute_typed(sql, &[]));
        Ok(rows.await?.is_some_and(|rows| rows > 0))
    }

    /// Whether the error is a refusal of the question. If that will last, it is remembered.
    pub fn note_refusal(&self, topic: &str, refusal: &ServerError) -> bool {
        if refusal.is_fatal()
            || is_of(refusal.code(), &["08"])
            || refusal.is_serializable_on_standby()
        {
            return false;
        }
        let will_last = match refusal.is_from_server() {
            true => !is_of(refusal.code(), &PASSING),
            false => is_of(refusal.code(), &LASTING_FROM_A_PROXY),
        };
        if will_last {
            self.refused.insert(topic);
            info!(pool = self.config().name, %refusal, "the server refuses a question: doing without");
        }
        true
    }

    pub async fn ask(&self, sql: &str) -> Result<Option<Vec<TextRow>>, Error> {
        self.ask_about(sql, sql).await
    }

    pub async fn ask_row(&self, sql: &str) -> Result<TextRow, Error> {
        let rows = self.ask_about(sql, &format!("{FILLER} {sql}")).await?;
        Ok(rows.into_iter().flatten().next().unwrap_or_default())
    }

    /// A row for each question. They share one request, unless that is refused.
    pub async fn ask_together<const N: usize>(
        &self,
        questions: [&str; N],
    ) -> Result<[TextRow; N], Error> {
        let mut answers = std::array::from_fn(|_| TextRow::default());
        let (open, places): (Vec<_>, Vec<_>) = (questions.into_iter().zip(&mut answers))
            .filter(|(sql, _)| !self.is_refused(sql))
            .unzip();
        let together = self.ask(&open.join("; ")).await?;
        let mut rows = (together.filter(|rows| rows.len() == open.len()).into_iter()).flatten();
        for (sql, place) in open.into_iter().zip(places) {
            *place = match rows.next() {
                Some(row) => row,
                None => self.ask_row(sql).await?,
            };
        }
        Ok(answers)
    }

    pub fn is_refused(&self, topic: &str) -> bool {
        self.refused.contains(topic)
    }
}
