//! The caller's code: it runs a call's steps, and writes down what it sees.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::Range;
use std::pin::pin;

use bytes::Bytes;
use futures_util::future::{LocalBoxFuture, join_all};
use futures_util::{FutureExt, SinkExt};
use mendpool::postgres::{Executor, Tx};
use mendpool::{Error, Outcome};
use tokio_postgres::Client;

use crate::handle::Handle;
use crate::program::{Call, Method, Step, Style, Term, Way};
use crate::reference::{Status, enclose, status};
use crate::sql::Sql;
use crate::transcript::{Reply, Transcript, Write, describe, not_stored, numbered};

const COPY_ROWS: usize = 4;

pub enum Failure {
    Pool(Error),
    Driver(tokio_postgres::Error),
}

/// A failure on its way up, with the step that it speaks of.
pub struct Failed {
    pub failure: Failure,
    source: Option<(Step, Range<i64>)>,
}

type Rows = Result<Vec<String>, Failed>;

pub struct Caller<'a> {
    pub call: &'a Call,
    pub first: i64,
    style: Style,
    /// The reference takes one step at a time, caches nothing, and is not fooled by the driver.
    is_reference: bool,
    pub transcript: RefCell<Transcript>,
    /// How many rows each COPY has taken from its channel.
    copied: RefCell<HashMap<i64, usize>>,
}

impl<'a> Caller<'a> {
    pub fn new(call: &'a Call, first: i64, style: Style, is_reference: bool) -> Self {
        Self {
            call,
            first,
            style,
            is_reference,
            transcript: RefCell::default(),
            copied: RefCell::default(),
        }
    }

    /// One attempt at all of the call's steps.
    pub async fn work(&self, mut handle: Handle<'_, '_>) -> Result<(), Failed> {
        self.transcript.borrow_mut().replies.clear();
        self.transcript.borrow_mut().attempts += 1;
        if self.call.has(Term::Idempotent) {
            self.copied.borrow_mut().clear();
        }
        let done = self
            .sequence(&mut handle, &self.call.steps, self.first)
            .await;
        self.transcript.borrow_mut().has_finished_work |= done.is_ok();
        done
    }

    /// The call's only step, as a method of a pool or a scope.
    pub async fn statement(&self, db: &impl Executor) -> Result<(), Error> {
        let (step, numbers) = numbered(&self.call.steps, self.first)
            .next()
            .expect("a step");
        self.transcript.borrow_mut().has_finished_work = true;
        let rows = self.own(db, step, numbers.start);
        (self.record(step, numbers, rows).await).map_err(|failed| failed.failure.into())
    }

    /// Converts the error as `?` does, and believes what it then says of its step.
    pub fn act_on(&self, failed: Failed) -> Error {
        let error = Error::from(failed.failure);
        if let Some((step, numbers)) = failed.source {
            let mut transcript = self.transcript.borrow_mut();
            transcript.tell(numbers, error.outcome());
            // A closure's error would later speak of the whole closure.
            let as_told = error.clone().with_outcome(error.outcome());
            transcript.errors.push((step, as_told));
        }
        error
    }

    async fn sequence(
        &self,
        handle: &mut Handle<'_, '_>,
        steps: &[Step],
        first: i64,
    ) -> Result<(), Failed> {
        for (step, numbers) in numbered(steps, first) {
            self.step(handle, step, numbers).await?;
        }
        Ok(())
    }

    fn step<'s>(
        &'s self,
        handle: &'s mut Handle<'_, '_>,
        step: &'s Step,
        numbers: Range<i64>,
    ) -> LocalBoxFuture<'s, Result<(), Failed>> {
        let first = numbers.start;
        let inside = first..numbers.end - 1;
        let rows = async move {
            match step {
                Step::Atomic(steps) => self.atomic(handle, steps, inside).await?,
                Step::Join(steps) => self.join(handle, steps, first).await?,
                Step::Ignore(step) => {
                    let result = self.step(handle, step, inside).await;
                    let _ = result.map_err(|failed| self.act_on(failed));
                }
                _ if self.is_reference && self.call.encloses_each() => {
                    let request = self.request(handle, step, first);
                    return enclose(handle.driver().0, self.call, step, request).await;
                }
                _ => return self.request(handle, step, first).await,
            }
            Ok(Vec::new())
        };
        self.record(step, numbers, rows).boxed_local()
    }

    async fn request(&self, handle: &Handle<'_, '_>, step: &Step, n: i64) -> Rows {
        match (step, handle) {
            (Step::Own(..) | Step::Batch(_), Handle::Tx(tx)) => self.own(*tx, step, n).await,
            (Step::Own(method, sql) | Step::Driver(method, sql), _) => {
                let is_fresh = self.is_reference && *method == Method::PrepareCached;
                let method = if is_fresh { Method::Query } else { *method };
                Ok(handle.call_driver(method, sql, n, self.style).await?)
            }
            (Step::Copy(table), _) => self.copy(handle.driver().0, table, n).await,
            _ => {
                let text = self.batch(step.sql(), n);
                handle.driver().0.batch_execute(&text).await?;
                Ok(Vec::new())
            }
        }
    }

    async fn record(
        &self,
        step: &Step,
        numbers: Range<i64>,
        rows: impl Future<Output = Rows>,
    ) -> Result<(), Failed> {
        let is_leaf = step.children().is_empty();
        let writes = step.sql().iter().map(|sql| usize::from(sql.is_write()));
        let writes = writes.chain(matches!(step, Step::Copy(_)).then_some(COPY_ROWS));
        for (n, rows) in numbers.clone().zip(writes).filter(|(_, rows)| *rows > 0) {
            let (step, told) = (step.clone(), Outcome::Unknown);
            self.transcript
                .borrow_mut()
                .writes
                .insert(n, Write { step, rows, told });
        }
        let result = rows.await;
        let reply = match &result {
            Ok(rows) => Reply::Ok(rows.clone()),
            Err(failed) => failed.failure.reply(),
        };
        let mut transcript = self.transcript.borrow_mut();
        transcript
            .replies
            .insert(numbers.end - 1, (step.clone(), reply));
        // A row is no word that its statement has ended.
        if is_leaf && result.is_ok() && !matches!(step, Step::Driver(Method::FirstRow, _)) {
            transcript.tell(numbers.clone(), Outcome::Applied);
        }
        result.map(drop).map_err(|mut failed| {
            failed.source = failed.source.or(is_leaf.then(|| (step.clone(), numbers)));
            failed
        })
    }

    async fn own(&self, db: &impl Executor, step: &Step, n: i64) -> Rows {
        let Step::Own(method, sql) = step else {
            db.batch_execute(&self.batch(step.sql(), n)).await?;
            return Ok(Vec::new());
        };
        let bound = sql.bound(n, self.style);
        let (text, params) = (&bound.text, &bound.params());
        let rows = match method {
            Method::Execute => return Ok(vec![db.execute(text, params).await?.to_string()]),
            Method::QueryOne => vec![db.query_one(text, params).await?],
            Method::QueryOpt => Vec::from_iter(db.query_opt(text, params).await?),
            _ => db.query(text, params).await?,
        };
        Ok(rows.into_iter().map(describe).collect())
    }

    fn batch(&self, statements: &[Sql], first: i64) -> String {
        let texts = (statements.iter().zip(first..)).map(|(sql, n)| sql.inlined(n, self.style));
        texts.collect::<Vec<_>>().join("; ")
    }

    async fn copy(&self, client: &Client, table: &str, n: i64) -> Rows {
        let copy = async {
            let text = format!("COPY {table} (n, line) FROM STDIN");
            let mut sink = pin!(client.copy_in(&text).await?);
            while let Some(line) = self.next_line(n) {
                sink.send(Bytes::from(format!("{n}\t{line}\n"))).await?;
            }
            Ok(vec![sink.finish().await?.to_string()])
        };
        // Outside a transaction, the driver reports success before the commit.
        if self.is_reference && status(client).await == Status::Idle {
            client.batch_execute("BEGIN").await?;
            let rows = copy.await;
            client.batch_execute("COMMIT").await?;
            return rows;
        }
        copy.await
    }

    fn next_line(&self, n: i64) -> Option<usize> {
        let mut copied = self.copied.borrow_mut();
        let line = copied.entry(n).or_default();
        *line += 1;
        (*line <= COPY_ROWS).then_some(*line)
    }

    async fn atomic(
        &self,
        handle: &mut Handle<'_, '_>,
        steps: &[Step],
        numbers: Range<i64>,
    ) -> Result<(), Failed> {
        let first = numbers.start;
        // The pool undoes a savepoint that cannot be released, and the driver leaves it be.
        let undoes =
            matches!(handle, Handle::Connection(_)) || self.call.way == Way::ScopeTransaction;
        let mut transaction = match handle {
            Handle::Connection(client) if self.is_reference && self.call.is_read_only() => {
                client.build_transaction().read_only(true).start().await?
            }
            Handle::Connection(client) => client.transaction().await?,
            Handle::Transaction(outer) => outer.transaction().await?,
            Handle::Tx(tx) => {
                let work =
                    async |tx: &Tx<'_>| self.sequence(&mut Handle::Tx(tx), steps, first).await;
                return tx.savepoint(work).await.inspect_err(|_| self.undo(numbers));
            }
            Handle::Driver(..) => unreachable!("the driver's transactions need `&mut`"),
        };
        let done = self
            .sequence(&mut Handle::Transaction(&mut transaction), steps, first)
            .await;
        done.inspect_err(|_| self.undo(numbers.clone()))?;
        if self.is_reference && undoes && status(transaction.client()).await == Status::Failed {
            return Err(not_stored().into());
        }
        self.transcript.borrow_mut().has_finished_work = true;
        let committed = transaction.commit().await;
        committed.map_err(|error| {
            // The caller's own SQL may have committed some of it before.
            let is_whole = !self.call.has_sql(Sql::is_transaction_control);
            Failed {
                failure: Failure::Driver(error),
                source: is_whole.then(|| (Step::Atomic(steps.to_vec()), numbers)),
            }
        })
    }

    /// The caller has rolled these back, unless its own SQL has made something else of that.
    fn undo(&self, numbers: Range<i64>) {
        let outcome = match self.call.has_sql(Sql::is_transaction_control) {
            true => Outcome::Unknown,
            false => Outcome::NotApplied,
        };
        self.transcript.borrow_mut().tell(numbers, outcome);
    }

    async fn join(
        &self,
        handle: &mut Handle<'_, '_>,
        steps: &[Step],
        first: i64,
    ) -> Result<(), Failed> {
        let mut results = Vec::new();
        if self.is_reference {
            for (step, numbers) in numbered(steps, first) {
                results.push(self.step(handle, step, numbers).await);
            }
        } else {
            let run = async |(step, numbers)| self.step(&mut handle.shared(), step, numbers).await;
            results = join_all(numbered(steps, first).map(run)).await;
        }
        let mut failures = results.into_iter().filter_map(Result::err);
        let first_failure = failures.next();
        failures.for_each(|failed| _ = self.act_on(failed));
        first_failure.map_or(Ok(()), Err)
    }
}

impl Failure {
    fn reply(&self) -> Reply {
        match self {
            Self::Pool(error) => Reply::of_error(error),
            Self::Driver(error) => Reply::of_error(error),
        }
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Pool(error) => error,
            Failure::Driver(error) => error.into(),
        }
    }
}

impl From<Error> for Failed {
    fn from(error: Error) -> Self {
        let failure = Failure::Pool(error);
        Self {
            failure,
            source: None,
        }
    }
}

impl From<tokio_postgres::Error> for Failed {
    fn from(error: tokio_postgres::Error) -> Self {
        let failure = Failure::Driver(error);
        Self {
            failure,
            source: None,
        }
    }
}
