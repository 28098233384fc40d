//! A borrowed connection to a replica.

use std::time::Duration;

use mendpool::postgres::Scope;
use mendpool::tokio_postgres::{Client, Error};
use mendpool::{Outcome, PgConnection};
use testkit::eventually;

use super::{Pair, READ, pause_replay};
use crate::route::{Route, on_both_routes};
use crate::support::ends;

on_both_routes![
    a_replica_is_lent_only_if_it_has_the_position,
    a_replica_that_falls_behind_during_the_loan_serves_no_more,
    run_leaves_a_replica_that_fails,
];

async fn read(client: &Client) -> Result<(i64, bool), Error> {
    let row = ends(client.query_one(READ, &[])).await?;
    Ok((row.get(0), row.get(1)))
}

async fn borrow_replica(db: &Scope) -> PgConnection {
    // On a busy machine any single loan may fall back to the primary.
    ends(async {
        loop {
            let client = db.get().await.unwrap();
            if read(&client).await.is_ok_and(|(_, on_standby)| on_standby) {
                return client;
            }
        }
    })
    .await
}

async fn a_replica_is_lent_only_if_it_has_the_position(route: &Route) {
    let pair = Pair::on(route).await;
    let db = pair.reads().after(pair.write().await);
    pair.catch_up().await;
    let mut client = borrow_replica(&db).await;
    let tx = client.transaction().await.unwrap();
    assert_eq!(read(tx.client()).await.unwrap(), (1, true));
    tx.commit().await.unwrap();
    drop(client);

    pause_replay(&pair.standby).await;
    let db = pair.reads().after(pair.write().await);
    assert_eq!(read(&db.get().await.unwrap()).await.unwrap(), (2, false));
    assert_eq!(pair.counted("primary", "behind"), 1);
}

async fn a_replica_that_falls_behind_during_the_loan_serves_no_more(route: &Route) {
    let (pair, lag) = (Pair::on(route).await, Duration::from_secs(1));
    let mut client = borrow_replica(&pair.reads().max_lag(lag)).await;
    pause_replay(&pair.standby).await;
    pair.write().await;
    tokio::time::sleep(lag).await;
    let assert_refused = |error: Error| {
        let error = mendpool::Error::from(error);
        let told = (error.code().map(|it| it.code()), error.outcome());
        assert_eq!(told, (Some("40001"), Outcome::NotApplied), "{error}");
    };
    assert_refused(read(&client).await.unwrap_err());
    assert_refused(client.simple_query(READ).await.unwrap_err());
    let tx = client.transaction().await.unwrap();
    let (first, second) = tokio::join!(biased; tx.simple_query(READ), read(tx.client()));
    assert_refused(first.unwrap_err());
    assert!(second.is_err() && tx.commit().await.is_err());

    pair.standby.set("recovery_min_apply_delay", "0").await;
    eventually("it serves again", || async {
        (read(&client).await).is_ok_and(|seen| {
            assert_eq!(seen, (1, true));
            true
        })
    })
    .await;
}

async fn run_leaves_a_replica_that_fails(route: &Route) {
    let pair = Pair::on(route).await;
    let db = pair.reads();
    drop(borrow_replica(&db).await);
    pair.link.drop_reply_to(b"pg_is_in_recovery() FROM numbers");
    let seen = db.run(async |client| Ok::<_, mendpool::Error>(read(client).await?));
    assert_eq!(seen.await.unwrap(), (0, false));
}
