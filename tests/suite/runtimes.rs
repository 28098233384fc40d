//! One pool, shared by single-threaded runtimes.

use std::time::Duration;

use tokio::runtime::Builder;
use tokio::sync::oneshot;

use crate::support::{cluster, config, pool, waiting_in};

#[tokio::test]
async fn a_runtime_that_blocks_its_thread_is_not_a_silent_server() {
    let cluster = cluster().await;
    let locker = cluster.client().await;
    locker.batch_execute("BEGIN; LOCK numbers").await.unwrap();
    let pool = pool(&cluster.url(), config("blocked_runtime").max_size(3));
    // The first dial puts the watchdog on this runtime, which stays free.
    let _ours = pool.get().await.unwrap();

    let (block, told_to_block) = oneshot::channel();
    let (end, told_to_end) = oneshot::channel();
    let (theirs, (is_blocked, blocked)) = (pool.clone(), oneshot::channel());
    let thread = tokio::task::spawn_blocking(move || {
        let runtime = Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(async {
            // Both sockets belong to this runtime. One waits for a reply, and one is idle.
            let (busy, idle) = (theirs.get().await.unwrap(), theirs.get().await.unwrap());
            drop(idle);
            let (answer, ()) = tokio::join!(busy.batch_execute("TABLE numbers"), async {
                told_to_block.await.unwrap();
                is_blocked.send(()).unwrap();
                std::thread::sleep(Duration::from_secs(6));
            });
            // The other runtime's call needs this one to run again, and its end closes both.
            told_to_end.await.unwrap();
            answer
        })
    });
    waiting_in(&cluster, "relation", 1).await;
    block.send(()).unwrap();
    blocked.await.unwrap();
    locker.batch_execute("COMMIT").await.unwrap();
    // Long enough for the idle one to need a probe.
    tokio::time::sleep(Duration::from_millis(1200)).await;
    pool.query("SELECT 1", &[]).await.unwrap();
    let status = pool.status();
    end.send(()).unwrap();
    thread.await.unwrap().unwrap();
    assert_eq!((status.resets, status.closed, status.retries), (0, 0, 0));
}
