//! A counter that works in any recorder, whenever that is installed.

use metrics::{Key, Label, Level, Metadata, with_recorder};

static METADATA: Metadata = Metadata::new(module_path!(), Level::INFO, Some(module_path!()));

/// Recorders are sent increments, because statsd's ignores `Counter::absolute`.
#[derive(Default)]
pub(crate) struct Total {
    value: u64,
    /// How much each recorder has been sent, by its address. A new one is sent all that it missed.
    sent: Vec<(usize, u64)>,
}

impl Total {
    pub(crate) fn add_one(&mut self) {
        self.value += 1;
    }

    /// An increment of 0 is sent too, so that the series exists before its first event.
    pub(crate) fn publish(&mut self, name: &'static str, help: &'static str, labels: Vec<Label>) {
        // One look at the recorder, or one that is installed meanwhile would be sent a count twice.
        with_recorder(|recorder| {
            let address = std::ptr::from_ref(recorder).addr();
            let known = self.sent.iter().position(|&(to, _)| to == address);
            let sent = known.map_or(0, |at| self.sent.swap_remove(at).1);
            self.sent.push((address, self.value));
            recorder.describe_counter(name.into(), None, help.into());
            let counter = recorder.register_counter(&Key::from_parts(name, labels), &METADATA);
            counter.increment(self.value - sent);
        });
    }
}
