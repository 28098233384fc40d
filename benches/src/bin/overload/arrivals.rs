//! Open-loop arrivals: their times are fixed beforehand, so a slow pool cannot hold them back.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::time::Duration;

/// The times of a Poisson process, from its start.
pub fn poisson(per_second: f64, length: Duration, seed: u64) -> Vec<Duration> {
    let (mut times, mut time) = (Vec::new(), Duration::ZERO);
    loop {
        time += Duration::from_secs_f64(-uniform(seed, times.len()).ln() / per_second);
        if time >= length {
            return times;
        }
        times.push(time);
    }
}

/// Above 0, and at most 1. This hasher has fixed keys, so each run draws the same numbers.
fn uniform(seed: u64, index: usize) -> f64 {
    let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one((seed, index));
    hash.max(1) as f64 / u64::MAX as f64
}
