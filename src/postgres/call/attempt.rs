//! What every attempt does before and after its work.

use std::pin::{Pin, pin};

use futures_util::TryFutureExt;
use tokio_postgres::Client;

use super::context::{BeginCheck, Context};
use crate::error::{Error, ErrorKind};
use crate::pool::Failure;
use crate::postgres::backend::PgBackend;
use crate::postgres::connection::{Answers, Session};
use crate::postgres::error::statement_error;
use crate::postgres::protocol::{Span, Work};

pub(crate) struct Attempt<'a> {
    session: &'a Session,
    check: Option<(&'a dyn BeginCheck, Answers)>,
}

impl<'a> Attempt<'a> {
    /// Puts whatever `client` sends from now on under the call's terms.
    pub fn begin(context: &Context<'a>, client: &Client, session: &'a Session, span: Span) -> Self {
        let mut answers = None;
        if span == Span::Transaction || context.terms.need_transaction() {
            let question = context.check.and_then(|check| check.question(session));
            answers = session.apply_terms(Some(client), context.terms, span, question);
        }
        let check = context.check.zip(answers);
        Self { session, check }
    }

    /// For a connection at rest. `None` if there is nothing to check.
    pub fn of_check<B: PgBackend>(context: &Context<'a, B>, session: &'a Session) -> Option<Self> {
        let check = context.check?;
        let question = Some(check.question(session)?);
        let answers = session.apply_terms(None, context.terms, Span::Request, question);
        let check = Some((check, answers?));
        Some(Self { session, check })
    }

    /// Has the check answered, if there is one, with no work behind it.
    pub async fn check_first(&mut self, client: &Client) -> Result<(), Error> {
        if self.check.is_none() {
            return Ok(());
        }
        let nothing = client.batch_execute("SELECT 1").map_err(statement_error);
        self.checked(pin!(nothing)).await
    }

    /// Runs `work`, unless the check fails. Its answer comes ahead of any row.
    pub async fn checked<T>(
        &mut self,
        mut work: Pin<&mut impl Future<Output = Result<T, Error>>>,
    ) -> Result<T, Error> {
        let Some((check, answers)) = &mut self.check else {
            return work.await;
        };
        loop {
            let result = tokio::select! {
                biased;
                Ok(()) = answers.changed() => None,
                result = &mut work => Some(result),
            };
            if result.is_none() || answers.has_changed().unwrap_or(false) {
                let answer = answers.borrow_and_update().clone();
                let weighed = answer.map_or(Ok(()), |answer| check.weigh(self.session, answer));
                weighed.map_err(|why| Error::new(ErrorKind::Statement, why))?;
            }
            if let Some(result) = result {
                return result;
            }
        }
    }

    /// Call it before anything more is sent.
    pub async fn fail<E>(&self, work: Work, error: Error) -> Failure<E> {
        Failure::reported(Box::pin(self.session.report(work)).await, error)
    }
}
