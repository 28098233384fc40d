//! The code that clorinde generated from `queries/`.

use std::cell::Cell;

use futures_util::future::join_all;
use generated_queries::client::GenericClient;
use generated_queries::queries::notes::{self, List};
use generated_queries::types::Priority;
use mendpool::PgConnection;
use mendpool::tokio_postgres::Error;

use crate::route::{Route, assert_not_applied, note, on_both_routes};

on_both_routes!(
    generated_code_sees_only_its_tenant,
    a_generated_write_survives_a_lost_reply,
    a_generated_transaction_survives_a_lost_reply,
    a_generated_write_cut_before_its_commit_is_not_applied,
    run_repeats_a_generated_write_cut_before_its_commit,
);

async fn add(client: &impl GenericClient, body: &str) -> Result<i64, Error> {
    let add = notes::add();
    add.bind(client, &body, &Priority::high).one().await
}

async fn list(client: &impl GenericClient) -> Vec<List> {
    notes::list().bind(client).all().await.unwrap()
}

async fn generated_code_sees_only_its_tenant(route: &Route) {
    route.migrate().await;
    let tenants = ["ann", "bob", "cy"].map(async |tenant| {
        let db = route.tenant(tenant);
        let id = add(&*db.get().await.unwrap(), tenant).await.unwrap();
        let own = [List {
            id,
            body: tenant.to_owned(),
            priority: Priority::high,
        }];
        let mut client = db.get().await.unwrap();
        assert_eq!(list(&*client).await, own);
        let tx = client.transaction().await.unwrap();
        assert_eq!(list(&tx).await, own);
        tx.commit().await.unwrap();
        note(id, tenant, tenant)
    });
    let mut told = join_all(tenants).await;
    told.sort();
    assert_eq!(route.stored().await, told);
    assert_eq!(list(&*route.pool.get().await.unwrap()).await, []);

    let (first, owner, _) = &told[0];
    for (tenant, removed) in [("stranger", 0), (owner, 1)] {
        let client = route.tenant(tenant).get().await.unwrap();
        let count = notes::remove().bind(&*client, first).await.unwrap();
        assert_eq!(count, removed, "{tenant}");
    }
    assert_eq!(route.stored().await, told[1..]);
}

async fn a_generated_write_survives_a_lost_reply(route: &Route) {
    route.migrate().await;
    let client = route.tenant("ann").get().await.unwrap();
    let id = route.losing_the_commit_reply(add(&*client, "milk")).await;
    assert_eq!(route.stored().await, [note(id.unwrap(), "ann", "milk")]);
}

async fn a_generated_transaction_survives_a_lost_reply(route: &Route) {
    route.migrate().await;
    let mut client = route.tenant("ann").get().await.unwrap();
    let tx = client.transaction().await.unwrap();
    let milk = add(&tx, "milk").await.unwrap();
    let eggs = add(&tx, "eggs").await.unwrap();
    route.losing_the_commit_reply(tx.commit()).await.unwrap();
    let told = [note(milk, "ann", "milk"), note(eggs, "ann", "eggs")];
    assert_eq!(route.stored().await, told);
}

async fn a_generated_write_cut_before_its_commit_is_not_applied(route: &Route) {
    route.migrate().await;
    let client = route.tenant("ann").get().await.unwrap();
    route.link.drop_reply_to(b"milk");
    assert_not_applied(add(&*client, "milk").await.unwrap_err());
    assert_eq!(route.stored().await, []);
}

async fn run_repeats_a_generated_write_cut_before_its_commit(route: &Route) {
    route.migrate().await;
    route.link.drop_reply_to(b"milk");
    let runs = Cell::new(0);
    let work = async |client: &mut PgConnection| {
        runs.set(runs.get() + 1);
        Ok::<_, mendpool::Error>(add(&**client, "milk").await?)
    };
    let id = route.tenant("ann").run(work).await.unwrap();
    assert_eq!(runs.get(), 2);
    assert_eq!(route.stored().await, [note(id, "ann", "milk")]);
}
