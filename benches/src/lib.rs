//! What the benchmark programs share.

pub mod bulk;
pub mod in_memory;
pub mod peer;
pub mod report;
pub mod svg;

use anyhow::{Result, ensure};

/// The items whose name matches one of the filters, or all of them if there is no filter.
pub fn select<'a, T>(
    items: &'a [T],
    name: fn(&T) -> &str,
    filters: &[String],
) -> Result<Vec<&'a T>> {
    let names: Vec<_> = items.iter().map(name).collect();
    for filter in filters {
        ensure!(
            names.iter().any(|name| matches(name, filter)),
            "nothing matches {filter:?}; there are: {}",
            names.join(", ")
        );
    }
    let wanted = |item: &&T| filters.is_empty() || filters.iter().any(|f| matches(name(item), f));
    Ok(items.iter().filter(wanted).collect())
}

/// Whole words only, so that `loopback-1` does not select `loopback-1000`.
fn matches(name: &str, filter: &str) -> bool {
    format!("-{name}-").contains(&format!("-{filter}-"))
}
