//! What each kind of warm call costs on the wire.

use mendpool::postgres::Scope;
use mendpool::tokio_postgres::IsolationLevel::Serializable;

use crate::route::{Route, on_both_routes};
use crate::support::{INSERT, pool_without_cleaning};

on_both_routes![each_call_takes_the_round_trips_of_the_manual,];

/// The test has one thread, so the pool writes once for all that it sends without waiting.
async fn round_trips(route: &Route, call: impl AsyncFn()) -> usize {
    call().await;
    let before = route.link.packets_to_server();
    call().await;
    route.link.packets_to_server() - before
}

async fn each_call_takes_the_round_trips_of_the_manual(route: &Route) {
    route
        .cluster
        .sql("CREATE ROLE tenant; GRANT ALL ON numbers TO tenant")
        .await;
    // What is sent after the return is no part of the call.
    let config = route.config().max_size(1).exercise_on_return(false);
    let plain = pool_without_cleaning(&route.link.url(), config).scope();
    let tenant = (plain.clone().set("app.tenant", 7))
        .set("role", "tenant")
        .set("search_path", "public");
    let read = async |db: Scope| {
        round_trips(route, async || {
            drop(db.query("TABLE numbers", &[]).await.unwrap())
        })
        .await
    };
    let write = async |db: Scope| {
        round_trips(route, async || {
            assert_eq!(db.execute(INSERT, &[&1_i64]).await.unwrap(), 1)
        })
        .await
    };
    assert_eq!(write(plain.clone()).await, 1);
    assert_eq!(read(plain.clone().read_only()).await, 1);
    assert_eq!(read(tenant.clone().read_only()).await, 1);
    assert_eq!(
        read(tenant.clone().read_only().isolation_level(Serializable)).await,
        1
    );
    assert_eq!(write(tenant.clone()).await, 2);
    assert_eq!(write(plain.clone().exactly_once()).await, 3);
    assert_eq!(write(tenant.clone().exactly_once()).await, 3);

    for db in [
        plain.clone(),
        plain.exactly_once(),
        tenant.clone(),
        tenant.exactly_once(),
    ] {
        for statements in [1, 3] {
            let transaction = async || {
                let work = db.transaction(async |tx| {
                    for n in 0..statements {
                        tx.execute(INSERT, &[&(n as i64)]).await?;
                    }
                    Ok::<_, mendpool::Error>(())
                });
                work.await.unwrap();
            };
            assert_eq!(
                round_trips(route, transaction).await,
                statements + 2,
                "{db:?}"
            );
        }
    }
}
