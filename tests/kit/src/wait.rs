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
