//! What one kind of check found, on all routes.

use bench::report::{count_errors, table};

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
        self.details.extend(count_errors(name, messages));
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
