use std::task::Poll;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use crate::cluster::keeping_sessions;

pub(crate) const PATIENCE: Duration = Duration::from_secs(60);

/// Waits until `condition` holds, and panics naming `what` if that takes a minute.
pub async fn eventually<F: Future<Output = bool>>(what: &str, mut condition: impl FnMut() -> F) {
    let holds = async {
        let mut pause = Duration::from_millis(2);
        while !condition().await {
            sleep(pause).await;
            pause = (pause * 2).min(Duration::from_millis(25));
        }
    };
    if timeout(PATIENCE, keeping_sessions(holds)).await.is_err() {
        panic!("waited {PATIENCE:?} in vain for: {what}");
    }
}

/// Drops `call` unless it ends within that many polls.
pub async fn within_polls<T>(mut polls: usize, call: impl Future<Output = T>) -> Poll<T> {
    let mut call = std::pin::pin!(call);
    let counted = std::future::poll_fn(|cx| {
        polls -= 1;
        match call.as_mut().poll(cx) {
            Poll::Pending if polls > 0 => Poll::Pending,
            last => Poll::Ready(last),
        }
    });
    counted.await
}
