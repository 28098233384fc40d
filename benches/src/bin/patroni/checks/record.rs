//! A list that a task fills while others look at it.

use std::sync::{Arc, Mutex, MutexGuard};

pub struct Record<T>(Arc<Mutex<Vec<T>>>);

impl<T> Record<T> {
    pub fn new() -> Self {
        Self(Arc::default())
    }

    /// The task waits while this is held.
    pub fn entries(&self) -> MutexGuard<'_, Vec<T>> {
        self.0.lock().expect("no task has panicked")
    }
}

impl<T> Clone for Record<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}
