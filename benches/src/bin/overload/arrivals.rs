//! Open-loop arrivals: their times are fixed beforehand, so a slow pool cannot hold them back.

use std::time::Duration;

/// The times of a Poisson process, from its start.
pub fn poisson(per_second: f64, length: Duration, seed: u64) -> Vec<Duration> {
    let mut random = fastrand::Rng::with_seed(seed);
    let (mut times, mut time) = (Vec::new(), Duration::ZERO);
    loop {
        // Never 0, which has no logarithm.
        let uniform = 1.0 - random.f64();
        time += Duration::from_secs_f64(-uniform.ln() / per_second);
        if time >= length {
            return times;
        }
        times.push(time);
    }
}
