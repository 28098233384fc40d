//! What one kind of check found, on all routes.

use std::collections::BTreeMap;

use bench::report::table;

pub struct Findings {
    header: &'static [&'static str],
    pub rows: Vec<Vec<String>>,
    /// Each fails the run.
    pub misses: Vec<String>,
    pub details: Vec<String>,
}

impl Findings {
    pub fn new(header: &'static [&'static str]) -> Self {
        Self {
            header,
            rows: Vec::new(),
            misses: Vec::new(),
            details: Vec::new(),
        }
    }

    /// Adds a detail for each distinct message.
    pub fn note_errors<'a>(&mut self, name: &str, messages: impl IntoIterator<Item = &'a String>) {
        let mut counts = BTreeMap::new();
        for message in messages {
            *counts.entry(message).or_insert(0) += 1;
        }
        for (message, count) in counts {
            self.details
                .push(format!("{name}, {count} times: {message:?}"));
        }
    }

    pub fn print(&self, with_details: bool) {
        if !self.rows.is_empty() {
            table(self.header, self.rows.clone());
        }
        if with_details && !self.details.is_empty() {
            println!("- {}\n", self.details.join("\n- "));
        }
    }
}
