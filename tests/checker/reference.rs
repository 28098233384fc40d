//! What a call returns on a new connection of the bare driver, with the same settings.

use mendpool::Error;
use mendpool::deadpool_postgres::ClientWrapper;
use tokio_postgres::{Client, NoTls, SimpleQueryMessage};

use crate::handle::Handle;
use crate::program::{Call, Program, Step, Term};
use crate::sql::Sql;
use crate::steps::Caller;
use crate::transcript::{Transcript, not_stored};

#[derive(PartialEq)]
pub enum Status {
    Idle,
    Open,
    Failed,
}

pub async fn run(url: &str, program: &Program, call: &Call, first: i64) -> Transcript {
    let mut client = connect(url, program, &call.terms).await;
    let caller = Caller::new(call, first, program.style, true);
    let result = work(&caller, &mut client).await;
    // This also waits for what a dropped stream or transaction has left running.
    let is_left_open = status(&client).await != Status::Idle;
    let mut transcript = caller.transcript.into_inner();
    transcript.result = Some(match result {
        Ok(()) if is_left_open && !call.way.is_get() => Err(not_stored()),
        result => result,
    });
    transcript
}

/// The terms are made for the whole session, so no SQL of the call's can leave them by accident.
pub async fn connect(url: &str, program: &Program, terms: &[Term]) -> ClientWrapper {
    let (client, connection) = tokio_postgres::connect(url, NoTls).await.expect("connect");
    let task = tokio::spawn(async { _ = connection.await });
    let isolation = "default_transaction_isolation";
    let settings = terms.iter().filter_map(|term| match term {
        Term::Set(name, value) => Some((name.as_str(), value.as_str())),
        Term::RepeatableRead => Some((isolation, "repeatable read")),
        Term::Serializable => Some((isolation, "serializable")),
        _ => None,
    });
    let settings =
        settings.map(|(name, value)| format!("SELECT set_config('{name}', '{value}', false)"));
    let setup: Vec<_> = program
        .hook
        .iter()
        .map(|hook| hook.0.clone())
        .chain(settings)
        .collect();
    client
        .batch_execute(&setup.join("; "))
        .await
        .expect("make the settings");
    ClientWrapper::new(client, task)
}

async fn work(caller: &Caller<'_>, client: &mut ClientWrapper) -> Result<(), Error> {
    if !caller.call.is_enclosed() {
        let done = caller.work(Handle::Connection(client)).await;
        return done.map_err(|failed| failed.failure.into());
    }
    let mut builder = client.build_transaction();
    if caller.call.is_read_only() {
        builder = builder.read_only(true);
    }
    let mut transaction = builder.start().await?;
    let done = caller.work(Handle::Transaction(&mut transaction)).await;
    done.map_err(|failed| failed.failure)?;
    // The driver takes the COMMIT of a failed transaction for a success.
    if status(transaction.client()).await == Status::Failed {
        return Err(not_stored());
    }
    Ok(transaction.commit().await?)
}

/// Does by hand what the manual says of a borrower's `request` under a scope.
pub async fn enclose<T, E: From<tokio_postgres::Error>>(
    client: &Client,
    call: &Call,
    step: &Step,
    request: impl Future<Output = Result<T, E>>,
) -> Result<T, E> {
    let access = if call.is_read_only() { "READ ONLY" } else { "" };
    let is_idle = status(client).await == Status::Idle;
    let is_savepoint = matches!(step.sql(), [sql] if sql.is_savepoint_control());
    if !is_idle || is_savepoint || step.sql().iter().any(Sql::is_transaction_boundary) {
        let result = request.await;
        if is_idle && call.is_read_only() && status(client).await == Status::Open {
            client.batch_execute("SET TRANSACTION READ ONLY").await?;
        }
        return result;
    }
    client.batch_execute(&format!("BEGIN {access}")).await?;
    let result = request.await;
    client.batch_execute("COMMIT").await?;
    result
}

/// The driver does not say, so this asks the server.
pub async fn status(client: &Client) -> Status {
    let is_first = "SELECT WHERE now() = statement_timestamp()";
    match client.simple_query(is_first).await.as_deref() {
        Ok([.., SimpleQueryMessage::CommandComplete(1)]) => Status::Idle,
        Ok(_) => Status::Open,
        Err(_) => Status::Failed,
    }
}
