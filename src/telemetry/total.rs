//! A counter that works in any recorder, whenever that is installed.

use metrics::{Label, counter, describe_counter, with_recorder};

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
        let recorder = with_recorder(|recorder| std::ptr::from_ref(recorder).addr());
        let known = self.sent.iter().position(|&(to, _)| to == recorder);
        let sent = known.map_or(0, |at| self.sent.swap_remove(at).1);
        self.sent.push((recorder, self.value));
        describe_counter!(name, help);
        counter!(name, labels).increment(self.value - sent);
    }
}
