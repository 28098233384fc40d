//! A program's pools, and the calls on them.

use std::net::SocketAddr;
use std::task::Poll;
use std::time::Duration;

use futures_util::future::try_join_all;
use mendpool::postgres::Scope;
use mendpool::{Error, Outcome, PgConnection, PgPool, PoolConfig, Postgres};
use testkit::within_polls;
use tokio_postgres::IsolationLevel;

use crate::handle::Handle;
use crate::program::{Call, Program, Route, Step, Term, Way};
use crate::servers::url;
use crate::steps::{Caller, Failure};
use crate::transcript::Transcript;

pub struct Pools {
    pub primary: PgPool,
    /// It dials only if a call has the term.
    pub replicas: PgPool,
}

impl Pools {
    pub fn new(program: &Program, primary: SocketAddr, standby: SocketAddr) -> Self {
        Self {
            primary: pool(program, primary),
            replicas: pool(program, standby),
        }
    }

    pub fn both(&self) -> [&PgPool; 2] {
        [&self.primary, &self.replicas]
    }

    pub async fn run(&self, program: &Program, call: &Call, first: i64) -> Transcript {
        let caller = Caller::new(call, first, program.style, false);
        let polls = call.polls.unwrap_or(usize::MAX);
        let result = match within_polls(polls, self.call(&caller)).await {
            Poll::Ready(result) => Some(result),
            Poll::Pending => None,
        };
        let mut transcript = caller.transcript.into_inner();
        let all = first..i64::MAX;
        let is_rolled_back = call.is_enclosed() && !transcript.has_finished_work;
        match &result {
            None if is_rolled_back => transcript.tell(all, Outcome::NotApplied),
            // A borrower keeps what it has heard, unless that was in a transaction.
            None if call.way.is_get() && !call.has_step(Step::is_atomic) => {}
            None => transcript.tell(all, Outcome::Unknown),
            // A borrower's error speaks only of its own step.
            Some(Err(error)) if !call.way.is_get() => transcript.tell(all, error.outcome()),
            Some(_) => {}
        }
        transcript.result = result;
        transcript
    }

    async fn call(&self, caller: &Caller<'_>) -> Result<(), Error> {
        let (pool, call) = (&self.primary, caller.call);
        let work = async |handle: Handle<'_, '_>| {
            caller.work(handle).await.map_err(|failed| failed.failure)
        };
        let lent = async |client: &mut mendpool::deadpool_postgres::Client| {
            work(Handle::Connection(client))
                .await
                .map_err(|failure| match failure {
                    Failure::Driver(error) => error,
                    Failure::Pool(error) => unreachable!("only the driver was called: {error}"),
                })
        };
        let is_idempotent = call.has(Term::Idempotent);
        match call.way {
            Way::Statement if call.terms.is_empty() => caller.statement(pool).await,
            Way::Statement => caller.statement(&self.scope(&call.terms).await?).await,
            Way::ScopeTransaction => {
                let scope = self.scope(&call.terms).await?;
                scope
                    .transaction(async |tx| Ok(work(Handle::Tx(tx)).await?))
                    .await
            }
            Way::PoolTransaction => {
                // As a helper that takes deadpool's own type would have it.
                let driver = async |tx: &mendpool::deadpool_postgres::Transaction<'_>| {
                    Ok(work(Handle::Driver(tx.client(), &tx.statement_cache)).await?)
                };
                match is_idempotent {
                    true => {
                        pool.idempotent()
                            .transaction(async |tx| driver(tx).await)
                            .await
                    }
                    false => pool.transaction(async |tx| driver(tx).await).await,
                }
            }
            Way::Get | Way::ScopeGet => {
                let mut client = match call.way {
                    Way::Get => pool.get().await?,
                    _ => self.scope(&call.terms).await?.get().await?,
                };
                let done = caller.work(Handle::Connection(&mut client)).await;
                done.map_err(|failed| caller.act_on(failed))
            }
            Way::ScopeRun => {
                let scope = self.scope(&call.terms).await?;
                scope
                    .run(async |client| Ok(work(Handle::Connection(client)).await?))
                    .await
            }
            Way::Run if is_idempotent => pool.idempotent().run("checker", lent).await,
            Way::Run => pool.run("checker", lent).await,
        }
    }

    async fn scope(&self, terms: &[Term]) -> Result<Scope, Error> {
        let mut scope = self.primary.scope();
        for term in terms {
            scope = match term {
                Term::ExactlyOnce => scope.exactly_once(),
                Term::Idempotent => scope.idempotent(),
                Term::TimeoutMillis(millis) => scope.timeout(Duration::from_millis(*millis)),
                Term::MaxAttempts(attempts) => scope.max_attempts(*attempts),
                Term::Set(name, value) => scope.set(name, value),
                Term::RepeatableRead => scope.isolation_level(IsolationLevel::RepeatableRead),
                Term::Serializable => scope.isolation_level(IsolationLevel::Serializable),
                Term::ReadOnly => scope.read_only(),
                Term::Shared => scope.shared(),
                Term::Replicas => scope.replicas(&self.replicas),
                Term::After => {
                    (scope.replicas(&self.replicas)).after(self.primary.position().await?)
                }
                Term::MaxLag => (scope.replicas(&self.replicas)).max_lag(Duration::from_secs(10)),
            };
        }
        Ok(scope)
    }
}

/// Borrows as many connections as the pool may have.
pub async fn borrow_all(pool: &PgPool) -> Result<Vec<PgConnection>, Error> {
    try_join_all((0..pool.status().max_size).map(|_| pool.get())).await
}

/// Only pauses are shorter than by default. A limit that a busy machine can reach would make a run
/// depend on that machine.
fn pool(program: &Program, address: SocketAddr) -> PgPool {
    let names_statements = program.route == Route::PgBouncerWithStatements;
    let mut postgres = Postgres::new(&url(address)).expect("a valid URL");
    postgres = postgres.pooler_supports_prepared_statements(names_statements);
    if let Some(hook) = program.hook.clone() {
        postgres = postgres.on_connect(move |client| {
            let sql = hook.0.clone();
            Box::pin(async move { Ok(client.batch_execute(&sql).await?) })
        });
    }
    let config = PoolConfig::default()
        .max_size(1 + program.extra_connections)
        .backoff([Duration::from_millis(2)])
        .cancel_abandoned_after(Duration::from_millis(5));
    PgPool::with_backend(postgres, config).expect("valid settings")
}
