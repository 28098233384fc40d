//! Mixes faults under writers for a while, and then checks the pool and the data.
//!
//! `cargo run --release --example soak -- 10m 7` runs for ten minutes with the seed 7. Linux only.

mod app;
mod faults;

use std::alloc::System;
use std::time::{Duration, Instant};

use fastrand::Rng;
use mendpool::prometheus::Renderer;
use mendpool::{PgPool, PoolConfig};
use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};
use testkit::{Scrape, eventually};

use app::App;
use faults::{Database, Fault};

#[global_allocator]
static HEAP: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const SIZE: usize = 8;
/// Room for buffers that have grown, and for the harness's own records.
const HEAP_SLACK: usize = 512 << 10;

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1);
    let length = humantime::parse_duration(arguments.next().as_deref().unwrap_or("1m"))?;
    let seed = arguments.next().map_or(Ok(1), |seed| seed.parse())?;
    soak(length, seed).await;
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_short_soak() {
    soak(Duration::ZERO, 1).await;
}

/// Runs rounds of every fault in a random order: at least two, the first being the baseline.
async fn soak(length: Duration, seed: u64) {
    let (began, mut rng) = (Instant::now(), Rng::with_seed(seed));
    let metrics = mendpool::prometheus::install().unwrap();
    let mut database = Database::start().await;
    let pool = PgPool::new(&database.url(), PoolConfig::default().max_size(SIZE)).unwrap();
    pool.create_commit_table().await.unwrap();
    let app = App::new(&pool, rng.u64(..));
    let mut footprints = Vec::new();
    while footprints.len() < 2 || began.elapsed() < length {
        let writers = app.start_writers();
        let mut faults = Fault::ALL;
        rng.shuffle(&mut faults);
        for fault in faults {
            app.progress().await;
            fault.strike(&mut database, &app, &mut rng).await;
        }
        app.progress().await;
        writers.stop().await;
        // The details of each call would count as growth.
        app.ledger.take_calls();
        let footprint = come_to_rest(&pool, &database, &metrics).await;
        println!(
            "{:>4} s  {footprint:?}  {faults:?}",
            began.elapsed().as_secs()
        );
        footprints.push(footprint);
    }

    let settlings = Scrape::parse(&metrics.render()).sum("mendpool_settlings_total", &[]);
    println!(
        "{} faults, {} resets, {settlings} settlings",
        footprints.len() * Fault::ALL.len(),
        pool.status().resets
    );
    app.check(database.primary()).await;
    let (first, last) = (&footprints[0], &footprints[footprints.len() - 1]);
    assert!(last.heap <= first.heap + HEAP_SLACK, "memory grew");
    assert!(last.tasks <= first.tasks, "tasks grew");
    assert!(last.descriptors <= first.descriptors, "descriptors grew");
}

#[derive(Clone, Copy, Debug)]
struct Footprint {
    heap: usize,
    tasks: usize,
    descriptors: usize,
}

/// Checks that every slot is back and that the gauges agree with the server.
async fn come_to_rest(pool: &PgPool, database: &Database, metrics: &Renderer) -> Footprint {
    let every_slot = futures_util::future::try_join_all((0..SIZE).map(|_| pool.get()));
    drop(every_slot.await.expect("a slot was lost"));
    eventually("the gauges agree with the server", || async {
        let backends = database.primary().backends().await;
        let scrape = Scrape::parse(&metrics.render());
        let gauge = |name| scrape.sum(name, &[]) as usize;
        let (size, available) = (gauge("mendpool_size"), gauge("mendpool_available"));
        (size, available, gauge("mendpool_waiting")) == (backends, backends, 0)
    })
    .await;
    // Time for the connections that were closed last to let go of their tasks and sockets.
    tokio::time::sleep(Duration::from_secs(3)).await;
    let heap = HEAP.stats();
    Footprint {
        heap: heap.bytes_allocated.saturating_sub(heap.bytes_deallocated),
        tasks: tokio::runtime::Handle::current()
            .metrics()
            .num_alive_tasks(),
        descriptors: std::fs::read_dir("/proc/self/fd").unwrap().count(),
    }
}
