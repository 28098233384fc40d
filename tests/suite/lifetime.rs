//! Reaping on a real server, and dropping things in awkward places.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::Duration;

use mendpool::PgConnection;
use testkit::{Cluster, Proxy, eventually};
use tokio::runtime::{Builder, Handle, Runtime};

use crate::support::{backend_pid, borrow, config, pool, warm};

fn runtime() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

#[tokio::test]
async fn a_quiet_pool_says_goodbye_and_then_sends_no_byte() {
    let cluster = Cluster::start().await;
    let proxy = Proxy::start(cluster.addr()).await;
    let short = Duration::from_millis(100);
    let pool = pool(
        &proxy.url(),
        config("quiet")
            .idle_timeout(short * 10)
            .reap_interval(short),
    );
    drop(borrow(&pool, 4).await);
    eventually("each sends Terminate", || async {
        proxy.terminates() == 4 && proxy.open() == 0
    })
    .await;
    let before = (proxy.bytes_to_server(), proxy.attempts());
    tokio::time::sleep(short * 20).await;
    assert_eq!((proxy.bytes_to_server(), proxy.attempts()), before);
    assert_eq!((pool.status().size, cluster.backends().await), (0, 0));
}

#[tokio::test]
async fn a_handle_can_be_dropped_on_a_plain_thread_or_in_a_panic() {
    let cluster = Cluster::start().await;
    let pool = pool(&cluster.url(), config("awkward_drops").max_size(1));
    let drops: [fn(PgConnection); 2] = [
        |connection| std::thread::spawn(|| drop(connection)).join().unwrap(),
        |connection| {
            let unwound = catch_unwind(AssertUnwindSafe(|| {
                let _held = connection;
                resume_unwind(Box::new(()))
            }));
            assert!(unwound.is_err());
        },
    ];
    for drop_it in drops {
        for sql in ["SELECT 1", "BEGIN"] {
            let connection = pool.get().await.unwrap();
            connection.batch_execute(sql).await.unwrap();
            drop_it(connection);
        }
    }
    warm(&pool, 1).await;
    assert_eq!(pool.status().opened, 1);
}

#[test]
fn a_pool_outlives_the_runtimes_that_use_it() {
    let host = runtime();
    let cluster = host.block_on(Cluster::start());
    let pool = pool(
        &cluster.url(),
        config("many_runtimes").max_size(2).min_idle(1),
    );
    for _ in 0..3 {
        let brief = runtime();
        let held = brief.block_on(async {
            warm(&pool, 2).await;
            let held = pool.get().await.unwrap();
            held.batch_execute("BEGIN").await.unwrap();
            held
        });
        drop(brief);
        drop(held);
        assert_eq!(pool.status().size, 0);
    }
}

#[tokio::test]
async fn a_detached_connection_outlives_its_pool() {
    let cluster = Cluster::start().await;
    let pool = pool(&cluster.url(), config("detached"));
    let client = pool.get().await.unwrap().detach();
    pool.close().await;
    assert_eq!([backend_pid(&client).await], *cluster.backend_pids().await);
    drop(client);
    cluster.wait_for_backends(0).await;
}

#[test]
fn a_hundred_dropped_pools_leave_no_task_and_no_backend() {
    // The kit's own tasks run elsewhere, so that every task counted is a pool's.
    let host = Runtime::new().unwrap();
    let cluster = host.block_on(Cluster::start());
    let counted = runtime();
    counted.block_on(async {
        for n in 0..100 {
            let pool = pool(&cluster.url(), config("dropped").min_idle(n % 2));
            let connection = pool.get().await.unwrap();
            connection.batch_execute("SELECT 1").await.unwrap();
            if n % 3 == 0 {
                drop(pool);
            }
            drop(connection);
        }
        eventually("the tasks end", || async {
            Handle::current().metrics().num_alive_tasks() == 0
        })
        .await;
    });
    host.block_on(cluster.wait_for_backends(0));
}

#[test]
fn a_pool_that_outlives_its_runtime_is_freed() {
    let held = std::sync::Arc::new(());
    let freed = std::sync::Arc::downgrade(&held);
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_all().build().unwrap();
    let cluster = runtime.block_on(testkit::Cluster::start());
    let postgres = mendpool::Postgres::new(&cluster.url()).unwrap();
    let postgres = postgres.override_action(move |_| {
        let _ = &held;
        None
    });
    let pool = mendpool::Pool::with_backend(postgres, config("freed")).unwrap();
    runtime.block_on(crate::support::warm(&pool, 3));
    drop((runtime, pool));
    assert_eq!(freed.strong_count(), 0);
}
