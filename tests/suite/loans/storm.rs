//! Eight writers of code that knows only deadpool-postgres.

use mendpool::deadpool_postgres::Client;
use mendpool::postgres::Scope;
use mendpool::{Error, Outcome, tokio_postgres};

use crate::route::{Route, on_both_routes};
use crate::settling::storm::{ADD, through_every_fault};

on_both_routes![each_error_is_not_applied, run_meets_no_error];

async fn add(client: &mut Client, n: i64) -> Result<i64, tokio_postgres::Error> {
    if n % 2 == 0 {
        return Ok(client.query_one(ADD, &[&n]).await?.get(0));
    }
    let tx = client.transaction().await?;
    let sum = match n % 4 {
        1 => tx.query_one(ADD, &[&n]).await?.get(0),
        _ => tx
            .query_one(&tx.prepare_cached(ADD).await?, &[&n])
            .await?
            .get(0),
    };
    tx.commit().await?;
    Ok(sum)
}

async fn each_error_is_not_applied(route: &Route) {
    through_every_fault(route, async |db: Scope, n| {
        let written = async { Ok::<_, Error>(add(&mut *db.get().await?, n).await?) };
        let check = |error: &Error| assert_eq!(error.outcome(), Outcome::NotApplied, "{error}");
        written.await.inspect_err(check).ok()
    })
    .await;
}

async fn run_meets_no_error(route: &Route) {
    through_every_fault(route, async |db: Scope, n| {
        let written = db.run(async |client| Ok::<_, Error>(add(client, n).await?));
        Some(written.await.unwrap())
    })
    .await;
}
