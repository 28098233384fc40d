//! The pool's own questions to a server, any of which it can do without. They use the simple
//! protocol, which prepares nothing.

use tokio_postgres::{Client, Error};

use super::Session;
use super::state::State;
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
    /// `None` if the question about `topic` is refused, now or lately. It fails only with the
    /// connection. The caller sets the deadline.
    async fn ask_about(
        &self,
        client: &Client,
        topic: &str,
        sql: &str,
    ) -> Result<Option<Vec<TextRow>>, Error> {
        if !self.refused.needs_read_committed() {
            match self.ask_at_current_level(client, topic, sql).await {
                Err(error) if error.as_db_error().is_some_and(is_serializable_on_standby) => {}
                answer => return answer,
            }
            self.refused.require_read_committed();
            self.wait_until(State::is_at_rest).await;
        }
        let sql = format!("{READ_COMMITTED} {sql}");
        self.ask_at_current_level(client, topic, &sql).await
    }

    /// The same, but it leaves the isolation level alone, as it must in an open transaction. So it
    /// also fails on a standby at SERIALIZABLE, which is no refusal of this question.
    pub async fn ask_at_current_level(
        &self,
        client: &Client,
        topic: &str,
        sql: &str,
    ) -> Result<Option<Vec<TextRow>>, Error> {
        if self.is_refused(topic) {
            return Ok(None);
        }
        let error = match client
            .simple_query(&format!("{TO_THE_PRIMARY} {sql}"))
            .await
        {
            Ok(messages) => return Ok(Some(TextRow::all_of(messages))),
            Err(error) => error,
        };
        self.do_without(topic, error).await.map(|()| None)
    }

    /// Unlike the other questions, it goes as the unnamed statement. False if it is refused.
    pub async fn has_rows(&self, client: &Client, sql: &str) -> Result<bool, Error> {
        if self.is_refused(sql) || self.refused.needs_read_committed() {
            return Ok(false);
        }
        match client.execute_typed(sql, &[]).await {
            Ok(rows) => Ok(rows > 0),
            Err(error) => self.do_without(sql, error).await.map(|()| false),
        }
    }

    /// Fails unless the error is a refusal.
    async fn do_without(&self, topic: &str, error: Error) -> Result<(), Error> {
        let refusal = error.as_db_error().map(ServerError::from_driver);
        if !refusal.is_some_and(|refusal| self.note_refusal(topic, &refusal)) {
            return Err(error);
        }
        // An error comes ahead of the end of its reply, and nothing may be sent behind that.
        self.wait_until(State::is_at_rest).await;
        Ok(())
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

    pub async fn ask(&self, client: &Client, sql: &str) -> Result<Option<Vec<TextRow>>, Error> {
        self.ask_about(client, sql, sql).await
    }

    pub async fn ask_row(&self, client: &Client, sql: &str) -> Result<TextRow, Error> {
        let rows = self
            .ask_about(client, sql, &format!("{FILLER} {sql}"))
            .await?;
        Ok(rows.into_iter().flatten().next().unwrap_or_default())
    }

    /// A row for each question. They share one request, unless that is refused.
    pub async fn ask_together<const N: usize>(
        &self,
        client: &Client,
        questions: [&str; N],
    ) -> Result<[TextRow; N], Error> {
        let mut answers = std::array::from_fn(|_| TextRow::default());
        let (open, places): (Vec<_>, Vec<_>) = (questions.into_iter().zip(&mut answers))
            .filter(|(sql, _)| !self.is_refused(sql))
            .unzip();
        let together = self.ask(client, &open.join("; ")).await?;
        let mut rows = (together.filter(|rows| rows.len() == open.len()).into_iter()).flatten();
        for (sql, place) in open.into_iter().zip(places) {
            *place = match rows.next() {
                Some(row) => row,
                None => self.ask_row(client, sql).await?,
            };
        }
        Ok(answers)
    }

    pub fn is_refused(&self, topic: &str) -> bool {
        self.refused.contains(topic)
    }
}
