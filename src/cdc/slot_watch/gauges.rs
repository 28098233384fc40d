//! The slot watch's metrics. A series cannot be removed, so a slot that was not read is published
//! as unhealthy. Otherwise its last good values would stand.

use metrics::Label;

use super::health::{Health, Level};
use super::reading::Reading;
use crate::cdc::series::set_gauge;

pub(super) struct Gauges(pub(super) Vec<Label>);

impl Gauges {
    pub(super) fn up(&self, up: bool) {
        let help = "1 if the last reading of the replication slots succeeded.";
        set_gauge("mendpool_slot_watch_up", help, &self.0, up.into());
    }

    /// `reading` is `None` if the slot is gone, or could not be read.
    pub(super) fn slot(&self, name: &str, reading: Option<&Reading>, health: Health) {
        let (retained, share) = match reading {
            // The server says that such a slot retains nothing, which would silence an alert.
            _ if health.level >= Level::Lost => (f64::NAN, 1.0),
            Some(reading) => (reading.retained_bytes, reading.share),
            None => (f64::NAN, f64::NAN),
        };
        let mut labels = self.0.clone();
        labels.push(Label::new("slot", name.to_owned()));
        let set = |name, help, value| set_gauge(name, help, &labels, value);
        set(
            "mendpool_slot_retained_bytes",
            "WAL that the slot retains; NaN if it is lost, gone or unread.",
            retained,
        );
        set(
            "mendpool_slot_retained_ratio",
            "Retained WAL over max_slot_wal_keep_size; 0 without a limit, 1 if lost or gone.",
            share,
        );
        set(
            "mendpool_slot_active",
            "1 if a consumer is connected to the slot.",
            reading.is_some_and(|reading| reading.active).into(),
        );
        set(
            "mendpool_slot_healthy",
            "1 if the slot was read and no warning about it stands.",
            (reading.is_some() && health.is_good()).into(),
        );
    }
}
