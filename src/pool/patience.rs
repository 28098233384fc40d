//! A timeout that does not blame the server for the client's own stalls.

use std::pin::pin;
use std::time::Duration;

use tokio::time::{Instant, timeout, timeout_at};

/// Long enough for the runtime to read what has already arrived.
const LAST_LOOK: Duration = Duration::from_millis(20);

/// Waits `limit` for `future`, and a moment more. If the timer fired late, this process was frozen
/// or starved, so the wait is extended by that delay.
pub(crate) async fn patiently<F: Future>(limit: Duration, future: F) -> Option<F::Output> {
    let mut future = pin!(future);
    let deadline = Instant::now() + limit;
    match timeout_at(deadline, &mut future).await {
        Ok(output) => Some(output),
        Err(_) => timeout(deadline.elapsed().min(limit) + LAST_LOOK, future)
            .await
            .ok(),
    }
}
