//! Imports between the crate's parts point one way, so that there is no circle.

use std::path::Path;

/// From the bottom up. A part may use those before it.
const LAYERS: &[&str] = &[
    "shield",
    "error",
    "verdict",
    "status",
    "config",
    "backend",
    "telemetry",
    "pool",
    "postgres/queries",
    "postgres/protocol",
    "postgres/error",
    "postgres/connect",
    "postgres/connection",
    "postgres/hosts",
    "postgres/watchdog",
    "postgres/backend",
    "postgres/call",
    "postgres/exactly_once",
    "postgres/replicas",
    "postgres/shared",
    "postgres/listen",
    "postgres/lock",
    "postgres/diesel",
    "postgres/scope",
    "cdc",
    "prometheus",
];

/// None of these may use another. `postgres/scope` combines them.
const FEATURES: [&str; 6] = [
    "exactly_once",
    "replicas",
    "shared",
    "listen",
    "lock",
    "diesel",
];

fn may_use(own: usize, other: usize) -> bool {
    let is_feature = |layer: usize| {
        let name = LAYERS[layer].strip_prefix("postgres/");
        name.is_some_and(|name| FEATURES.contains(&name))
    };
    other == own || other < own && !(is_feature(own) && is_feature(other))
}

fn layer_of(module: &[&str]) -> Option<usize> {
    LAYERS
        .iter()
        .position(|layer| module.starts_with(&layer.split('/').collect::<Vec<_>>()))
}

/// Returns how many imports it has checked.
fn check(path: &Path, module: &[&str]) -> usize {
    if path.is_dir() {
        let check_entry = |entry: std::io::Result<std::fs::DirEntry>| {
            let path = entry.unwrap().path();
            match path.file_stem().unwrap().to_str().unwrap() {
                "lib" | "layers" => 0,
                "mod" => check(&path, module),
                name => check(&path, &[module, &[name]].concat()),
            }
        };
        return path.read_dir().unwrap().map(check_entry).sum();
    }
    if module == ["postgres"] {
        return 0;
    }
    let own = layer_of(module).unwrap_or_else(|| panic!("{path:?} is in no layer"));
    let source = std::fs::read_to_string(path).unwrap();
    let imports = source.lines().filter_map(|line| line.strip_prefix("use "));
    let layers = imports.filter_map(|import| {
        let names: Vec<_> = import.trim_end_matches(';').split("::").collect();
        let base = match names[0] {
            "crate" => &[],
            "super" => &module[..module.len() - 1],
            _ => return None,
        };
        Some((import, layer_of(&[base, &names[1..]].concat())?))
    });
    layers
        .inspect(|&(import, layer)| assert!(may_use(own, layer), "{path:?} uses {import}"))
        .count()
}

#[test]
fn imports_point_down() {
    assert!(check(Path::new("src"), &[]) > 100);
}
