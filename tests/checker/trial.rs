//! Running one program, on the bare driver and on the pool.

use std::cell::Cell;
use std::panic::AssertUnwindSafe;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{join, join_all};
use mendpool::PgPool;
use testkit::{Interception, MessageProxy, PgBouncer};
use tokio::time::{Instant, sleep, timeout};

use crate::finding::{Finding, Observation, Rule};
use crate::pools::{Pools, borrow_all};
use crate::program::{Call, Fault, Program, Round, Route};
use crate::reference;
use crate::rules;
use crate::servers::{Servers, Stored, url};
use crate::transcript::Transcript;

/// Nothing in a program waits on purpose, so this is for a busy machine.
pub const PATIENCE: Duration = Duration::from_secs(20);
/// Begins each finding that has taken all the patience.
pub const TIMED_OUT: &str = "in the end";
/// More than any call has steps.
const NUMBERS_PER_CALL: i64 = 1000;

struct Trial<'a> {
    program: &'a Program,
    patience: Duration,
    servers: &'a mut Servers,
    proxy: MessageProxy,
    pools: Pools,
    observations: Vec<Observation>,
    stored: Stored,
}

/// Returns at most one finding for each call, and one for what the program has left behind.
pub async fn run(servers: &mut Servers, program: &Program, patience: Duration) -> Vec<Finding> {
    let pooler = servers.pooler(program.route).await;
    let proxy = MessageProxy::start(
        pooler
            .as_ref()
            .map_or(servers.primary.addr(), PgBouncer::addr),
    )
    .await;
    let mut trial = Trial {
        pools: Pools::new(program, proxy.addr(), servers.standby.addr()),
        program,
        patience,
        servers,
        proxy,
        observations: Vec::new(),
        stored: Stored::new(),
    };
    let ended = AssertUnwindSafe(trial.rounds()).catch_unwind().await;
    let left = ended.unwrap_or_else(|_| Err("a panic, whose message is above".into()));
    let (observations, mut stored) = (trial.observations, trial.stored);
    drop((trial.pools, trial.proxy, pooler));
    // Only now can no write be on its way.
    servers.end_sessions().await;
    merge(&mut stored, servers.take_stored().await);
    servers.reset().await;
    let mut findings: Vec<_> = (observations.iter())
        .filter_map(|seen| Some(*rules::judge(seen, &stored).err()?))
        .collect();
    let whole = Observation {
        program: program.clone(),
        ..Observation::default()
    };
    findings.extend(
        left.err()
            .map(|what| *whole.finding(Rule::NothingLeft, None, what)),
    );
    findings
}

fn merge(stored: &mut Stored, more: Stored) {
    for (n, rows) in more {
        stored.entry(n).or_default().extend(rows);
    }
}

impl<'a> Trial<'a> {
    async fn rounds(&mut self) -> Result<(), String> {
        // With the logins out of the way, a fault hits the calls.
        borrow_all(&self.pools.primary)
            .await
            .expect("the pool connects");
        self.come_to_rest().await?;
        for (index, round) in self.program.rounds.iter().enumerate() {
            self.round(index, round).await?;
            self.come_to_rest().await?;
            merge(&mut self.stored, self.servers.take_stored().await);
        }
        for pool in self.pools.both() {
            if pool.status().opened > 0 {
                let checked = timeout(self.patience, self.check_sessions(pool)).await;
                checked
                    .map_err(|_| format!("{TIMED_OUT}, a slot is lost: {:?}", pool.status()))??;
            }
            pool.close().await;
        }
        Ok(())
    }

    async fn round(&mut self, index: usize, round: &'a Round) -> Result<(), String> {
        if let Some(ddl) = &round.migration {
            self.servers.migrate(ddl).await;
        }
        let start = (1 + self.observations.len() as i64) * NUMBERS_PER_CALL;
        let mut numbers = (start..).step_by(NUMBERS_PER_CALL as usize);
        let number = |calls: &'a Vec<Call>| calls.iter().zip(&mut numbers).collect();
        let callers: Vec<Vec<_>> = round.callers.iter().map(number).collect();

        let (url, mut expected) = (url(self.servers.primary.addr()), Vec::new());
        for &(call, first) in callers.iter().flatten() {
            expected.push(reference::run(&url, self.program, call, first).await);
        }
        let mut late = self.servers.take_stored().await;
        let mut expected_rows = late.split_off(&start);
        merge(&mut self.stored, late);

        let got = timeout(self.patience, self.callers(&callers, round)).await;
        let got = got.map_err(|_| format!("{TIMED_OUT}, a call of round {index} hangs"))?;
        for ((&(call, first), expected), (got, fault)) in
            callers.iter().flatten().zip(expected).zip(got)
        {
            let later = expected_rows.split_off(&(first + NUMBERS_PER_CALL));
            self.observations.push(Observation {
                program: self.program.clone(),
                round: index,
                call: call.clone(),
                fault,
                got,
                expected,
                expected_rows: std::mem::replace(&mut expected_rows, later),
            });
        }
        Ok(())
    }

    /// Each call's transcript, with the fault if it may have hit that call.
    async fn callers(
        &self,
        callers: &[Vec<(&Call, i64)>],
        round: &Round,
    ) -> Vec<(Transcript, Option<Fault>)> {
        let (proxy, servers) = (&self.proxy, &*self.servers);
        servers.plan_faults(round).await;
        let interception = round.fault.and_then(|(fault, skip)| {
            let interception = match fault {
                Fault::CutRequest => Interception::CutRequest,
                Fault::CutReply => Interception::CutReply,
                Fault::ProxyError => Interception::ReplaceReply,
                Fault::Cancel | Fault::Ddl => Interception::PassRequest,
                Fault::Conflict => return None,
            };
            Some(proxy.intercept(interception, skip))
        });
        let (fault, has_struck) = (round.fault.map(|(fault, _)| fault), Cell::new(false));
        let strike = async {
            if let Some(interception) = interception
                && interception.await.is_ok()
            {
                has_struck.set(fault != Some(Fault::Ddl));
                match fault {
                    Some(Fault::Cancel) => {
                        sleep(Duration::from_millis(1)).await;
                        servers.cancel_statements().await;
                    }
                    Some(Fault::Ddl) => servers.alter_in_vain().await,
                    _ => {}
                }
            }
            std::future::pending::<()>().await
        };
        // A cancel lands later. And behind a pooler a connection can be lent again before the
        // reply to its last request has come, since it is not cleaned.
        let lingers = fault == Some(Fault::Cancel) || self.program.route != Route::Direct;
        // A cut that no call was waiting on, as of a Close, may meet the next one.
        let losses = || self.pools.primary.status().closed + self.pools.primary.status().resets;
        let (is_cut, earlier_losses) = (
            matches!(fault, Some(Fault::CutRequest | Fault::CutReply)),
            losses(),
        );
        let run = async |calls: &Vec<(&Call, i64)>| {
            let mut ended = Vec::new();
            for &(call, first) in calls {
                let is_unnoticed = is_cut && losses() == earlier_losses;
                let is_over = has_struck.get() && !lingers && !is_unnoticed;
                let transcript = self.pools.run(self.program, call, first).await;
                ended.push((transcript, has_struck.get() && !is_over));
            }
            ended
        };
        let ended = tokio::select! {
            biased;
            () = strike => unreachable!(),
            ended = join_all(callers.iter().map(run)) => ended,
        };
        let had_conflict = fault == Some(Fault::Conflict) && servers.has_had_conflict().await;
        // A dropped call may still be writing, and the next round's reference must meet no conflict.
        servers.plan_faults(&Round::default()).await;
        let with_fault = |(transcript, was_struck): (_, bool)| {
            (transcript, fault.filter(|_| was_struck || had_conflict))
        };
        ended.into_iter().flatten().map(with_fault).collect()
    }

    /// Waits until every connection is back, and the servers hold nothing of the app's.
    async fn come_to_rest(&self) -> Result<(), String> {
        let deadline = Instant::now() + self.patience;
        loop {
            let statuses = self.pools.both().map(PgPool::status);
            let left = match statuses
                .iter()
                .find(|pool| pool.available < pool.size || pool.waiting > 0)
            {
                Some(status) => vec![format!("{status:?}")],
                None => self.servers.activity().await,
            };
            if left.is_empty() {
                return Ok(());
            } else if Instant::now() > deadline {
                return Err(format!("{TIMED_OUT}, this is still there: {left:?}"));
            }
            sleep(Duration::from_millis(1)).await;
        }
    }

    /// Every slot can be borrowed, and its session is like a new one.
    async fn check_sessions(&self, pool: &PgPool) -> Result<(), String> {
        const STATE: &str = "SELECT shop.session_state()";
        let server = match std::ptr::eq(pool, &self.pools.primary) {
            true => &self.servers.primary,
            false => &self.servers.standby,
        };
        let url = url(server.addr());
        let (new, borrowed) = join(
            reference::connect(&url, self.program, &[]),
            borrow_all(pool),
        )
        .await;
        let expected: String = new.query_typed_one(STATE, &[]).await.expect(STATE).get(0);
        for client in borrowed.map_err(|error| format!("cannot borrow: {error}"))? {
            let state = client
                .query_typed_one(STATE, &[])
                .await
                .map(|row| row.get::<_, String>(0));
            if state.as_ref().ok() != Some(&expected) {
                return Err(format!(
                    "a session has {state:?}, and a new one {expected:?}"
                ));
            }
        }
        Ok(())
    }
}
