//! Keeps a panic in the app's subscriber or recorder from cutting the pool's own work short.

use std::panic::{AssertUnwindSafe, catch_unwind};

/// Runs code that calls into the app. `None` if it panicked, which the panic hook has reported.
pub(crate) fn shield<T>(foreign: impl FnOnce() -> T) -> Option<T> {
    catch_unwind(AssertUnwindSafe(foreign)).ok()
}

macro_rules! debug {
    ($($event:tt)*) => {{ $crate::shield::shield(|| ::tracing::debug!($($event)*)); }};
}

macro_rules! info {
    ($($event:tt)*) => {{ $crate::shield::shield(|| ::tracing::info!($($event)*)); }};
}

// Under its own name, the import would be mistaken for the attribute `warn`.
macro_rules! warning {
    ($($event:tt)*) => {{ $crate::shield::shield(|| ::tracing::warn!($($event)*)); }};
}

pub(crate) use debug;
pub(crate) use info;
pub(crate) use warning as warn;
