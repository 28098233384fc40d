//! What the metrics of the heartbeat and the slot watch share.

use metrics::{Label, describe_gauge, gauge};

use crate::backend::Backend;
use crate::pool::Dedicated;
use crate::shield::shield;

pub(super) fn pool_labels(dedicated: &Dedicated<impl Backend>) -> Vec<Label> {
    vec![
        Label::new("pool", dedicated.config().name.clone()),
        Label::new("endpoint", dedicated.backend().endpoint()),
    ]
}

/// Keeps no handle, since one made before the recorder is installed would record nothing.
pub(super) fn set_gauge(name: &'static str, help: &'static str, labels: &[Label], value: f64) {
    shield(|| {
        describe_gauge!(name, help);
        gauge!(name, labels.iter()).set(value);
    });
}
