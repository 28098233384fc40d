//! PgBouncer tries a server that has failed only every 15 s, which makes an outage longer.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use testkit::{PgBouncer, Shutdown};
use tokio::time::sleep;

use crate::support::{INSERT, cluster, config, pool, warm};

/// What Patroni takes to replace a leader, with its default times.
const FAILOVER: Duration = Duration::from_secs(35);

#[tokio::test]
async fn no_caller_fails_while_the_server_is_away_for_a_failover() {
    let cluster = cluster().await;
    let bouncers = tokio::join!(
        PgBouncer::start(&cluster, ""),
        PgBouncer::start_1_24(&cluster, "")
    );
    let pools = [&bouncers.0, &bouncers.1].map(|it| pool(&it.url(), config("long_failover")));
    for pool in &pools {
        warm(pool, 4).await;
    }
    cluster.stop(Shutdown::Immediate).await;
    let began = Instant::now();
    // Past `check_after_idle`, so that no write is in flight when PgBouncer finds out.
    let writes = async {
        sleep(Duration::from_millis(1100)).await;
        let pools = &pools;
        let write = async |n: i64| {
            let written = pools[n as usize % 2].execute(INSERT, &[&n]).await;
            println!("write {n} ended after {:.1?}", began.elapsed());
            written.err()
        };
        join_all((0..8).map(write)).await
    };
    let (errors, ()) = tokio::join!(writes, async {
        sleep(FAILOVER).await;
        cluster.start_again().await;
    });
    assert!(errors.iter().all(Option::is_none), "{errors:#?}");
    assert_eq!(cluster.numbers().await, Vec::from_iter(0..8));
}
