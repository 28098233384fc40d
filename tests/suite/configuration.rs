//! Settings from files and the environment.
#![cfg(feature = "serde")]

use std::time::Duration;

use config::FileFormat::{Json, Toml, Yaml};
use config::{Config, ConfigError, Environment, File, FileFormat};
use mendpool::cdc::{HeartbeatConfig, SlotWatchConfig};
use mendpool::{ErrorKind, PgPool, PoolConfig};
use testkit::Cluster;

/// Users have files like this one. Never edit it: add another for a new key.
const STORED_BY_0_1: &str = include_str!("../fixtures/pool-config-0.1.json");

const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

fn load(format: FileFormat, text: &str) -> Result<PoolConfig, ConfigError> {
    let file = File::from_str(text, format);
    Config::builder()
        .add_source(file)
        .build()?
        .try_deserialize()
}

/// An app's own settings, as the manual has them.
#[derive(Debug, serde::Deserialize)]
struct Settings {
    #[serde(default)]
    pool: PoolConfig,
    #[serde(default)]
    heartbeat: HeartbeatConfig,
    #[serde(default)]
    watch: SlotWatchConfig,
}

fn environment(variables: &[(&str, &str)]) -> Environment {
    let variables = variables
        .iter()
        .map(|&(name, value)| (name.into(), value.into()));
    Environment::with_prefix("APP")
        .separator("__")
        .source(Some(variables.collect()))
}

#[test]
fn the_stored_format_is_read_and_written_unchanged() {
    let expected = PoolConfig::default()
        .name("orders")
        .max_size(16)
        .min_idle(2)
        .idle_timeout(ms(300_000))
        .max_age(ms(5_400_000))
        .reap_interval(ms(2_000))
        .acquire_timeout(ms(20_000))
        .connect_timeout(ms(4_000))
        .exercise_on_return(false)
        .check_after_idle(ms(0))
        .check_timeout(ms(1_500))
        .backoff([ms(100), ms(1_000), ms(2_500)])
        .close_timeout(ms(25_000))
        .warn_held_after(ms(60_000))
        .cancel_abandoned_after(ms(750))
        .writable_timeout(ms(40_000))
        .check_after_silence(ms(6_000))
        .silence_timeout(ms(50_000))
        .statement_cache_size(64);
    assert_eq!(load(Json, STORED_BY_0_1).unwrap(), expected);
    assert_eq!(
        serde_json::from_str::<PoolConfig>(STORED_BY_0_1).unwrap(),
        expected
    );
    let stored: serde_json::Value = serde_json::from_str(STORED_BY_0_1).unwrap();
    assert_eq!(serde_json::to_value(&expected).unwrap(), stored);

    // The longest times are written in months and years.
    let days = |days: u64| ms(days * 86_400_000);
    for config in [
        PoolConfig::default(),
        expected.max_age(days(365)).idle_timeout(days(31)),
    ] {
        let written = serde_json::to_string(&config).unwrap();
        assert_eq!(load(Json, &written).unwrap(), config);
    }
}

/// An earlier release refuses a key that it does not know.
#[test]
fn a_key_added_since_is_written_only_when_set() {
    let stored: serde_json::Value = serde_json::from_str(STORED_BY_0_1).unwrap();
    let default = serde_json::to_value(PoolConfig::default()).unwrap();
    for key in default.as_object().unwrap().keys() {
        assert!(stored.get(key).is_some(), "{key}");
    }

    let config = PoolConfig::default()
        .max_waiters(0)
        .warn_slow_after(ms(1_500))
        .max_traced_sql(0);
    let mut expected = default;
    expected["max_waiters"] = 0.into();
    expected["warn_slow_after"] = "1s 500ms".into();
    expected["max_traced_sql"] = 0.into();
    assert_eq!(serde_json::to_value(&config).unwrap(), expected);
    assert_eq!(load(Json, &expected.to_string()).unwrap(), config);
    let nulls = "max_waiters:\nwarn_slow_after:\nmax_traced_sql:";
    assert_eq!(load(Yaml, nulls).unwrap(), PoolConfig::default());
}

#[test]
fn the_manual_has_a_row_for_every_key() {
    let manual = include_str!("../../docs/configuration.md");
    let stored: serde_json::Value = serde_json::from_str(STORED_BY_0_1).unwrap();
    for key in stored.as_object().unwrap().keys() {
        assert!(manual.contains(&format!("\n| `{key}` |")), "{key}");
    }
}

#[test]
fn every_source_gives_the_same_settings() {
    let expected = PoolConfig::default()
        .max_size(16)
        .max_age(ms(600_000))
        .exercise_on_return(false)
        .close_timeout(ms(0))
        .backoff([ms(250), ms(1_500)]);
    for (format, text) in [
        (
            Toml,
            "max_size = 16\nclose_timeout = 0\nmax_age = '10m'\nexercise_on_return = false\nbackoff = ['250ms', '1.5s']",
        ),
        (
            Yaml,
            "max_size: 16\nclose_timeout: 0s\nmax_age: 10 min\nexercise_on_return: off\nbackoff:\n  - 250ms\n  - 1s 500ms\nwarn_held_after:",
        ),
        (
            Json,
            r#"{"max_size": 16, "close_timeout": 0, "max_age": "600s", "exercise_on_return": false, "backoff": "250ms, 1500 ms", "warn_held_after": null}"#,
        ),
    ] {
        assert_eq!(load(format, text).expect(text), expected, "{text}");
    }
    let variables = environment(&[
        ("APP__POOL__MAX_SIZE", "16"),
        ("APP__POOL__CLOSE_TIMEOUT", "0"),
        ("APP__POOL__MAX_AGE", "10m"),
        ("APP__POOL__EXERCISE_ON_RETURN", "false"),
        ("APP__POOL__BACKOFF", "250ms,1500ms"),
    ]);
    for parsing in [false, true] {
        let loaded = Config::builder()
            .add_source(variables.clone().try_parsing(parsing))
            .build();
        assert_eq!(loaded.unwrap().get::<PoolConfig>("pool").unwrap(), expected);
    }
    assert_eq!(load(Toml, "").unwrap(), PoolConfig::default());
}

#[test]
fn a_number_is_never_made_of_a_word_or_a_fraction() {
    for key in [
        "max_size",
        "min_idle",
        "max_waiters",
        "max_traced_sql",
        "statement_cache_size",
    ] {
        for value in ["off", "no", "false", "on", "true", "2.6", "-0.4"] {
            let line = format!("{key}: {value}");
            let error = load(Yaml, &line).expect_err(&line).to_string();
            assert!(error.contains(key), "{line}: {error}");
        }
    }
    let whole = load(Yaml, "max_size: 16.0").unwrap();
    assert_eq!(whole, PoolConfig::default().max_size(16));
}

#[test]
fn what_an_env_file_leaves_around_a_value_is_dropped() {
    let pool = PoolConfig::default().name("orders").max_size(32);
    let pool = pool.exercise_on_return(false).close_timeout(ms(0));
    let heartbeat = HeartbeatConfig::default().enabled(false).table("beats");
    let watch = SlotWatchConfig::default().enabled(false);
    let expected = (
        pool.max_age(ms(600_000)).min_idle(1),
        heartbeat.stream("orders"),
        watch.slots(["a", "b"]),
    );
    for (end, parsing) in [("", true), ("\r", false), ("\r", true), (" ", false)] {
        let variables = [
            ("APP__POOL__NAME", "orders"),
            ("APP__POOL__MAX_SIZE", "32"),
            ("APP__POOL__MIN_IDLE", "1"),
            ("APP__POOL__EXERCISE_ON_RETURN", "false"),
            ("APP__POOL__CLOSE_TIMEOUT", "0"),
            ("APP__POOL__MAX_AGE", "10m"),
            ("APP__POOL__MAX_WAITERS", ""),
            ("APP__POOL__MAX_TRACED_SQL", ""),
            ("APP__POOL__WARN_HELD_AFTER", ""),
            ("APP__POOL__WARN_SLOW_AFTER", ""),
            ("APP__POOL__BACKOFF", ""),
            ("APP__HEARTBEAT__ENABLED", "Off"),
            ("APP__HEARTBEAT__TABLE", "beats"),
            ("APP__HEARTBEAT__STREAM", "orders"),
            ("APP__HEARTBEAT__SCHEMA", ""),
            ("APP__WATCH__ENABLED", "0"),
            ("APP__WATCH__SLOTS", "a, b"),
        ];
        let variables = variables.map(|(name, value)| (name, format!("{value}{end}")));
        let variables = variables.each_ref().map(|(name, value)| (*name, &**value));
        let whole = environment(&variables).try_parsing(parsing);
        let split = (whole.clone().list_separator(","))
            .with_list_parse_key("pool.backoff")
            .with_list_parse_key("watch.slots");
        for source in [whole, split] {
            let loaded = Config::builder().add_source(source).build().unwrap();
            let found: Settings = loaded.try_deserialize().unwrap();
            assert_eq!((found.pool, found.heartbeat, found.watch), expected);
        }
    }
}

#[tokio::test]
async fn a_file_and_the_environment_configure_a_real_pool() {
    let cluster = Cluster::start().await;
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("app.toml");
    std::fs::write(&path, "[pool]\nmax_size = 5\nacquire_timeout = '50ms'").unwrap();
    let settings: Settings = Config::builder()
        .add_source(File::from(path))
        .add_source(environment(&[("APP__POOL__MAX_SIZE", "1")]))
        .build()
        .and_then(Config::try_deserialize)
        .unwrap();
    let pool = PgPool::new(&cluster.url(), settings.pool).unwrap();
    let _only = pool.get_timeout(ms(60_000)).await.unwrap();
    let error = pool.get().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Busy);
    assert!(error.to_string().contains("after 50ms"), "{error}");
}

#[test]
fn a_mistake_is_an_error_that_names_the_key_and_the_cure() {
    for (line, cure) in [
        ("max_sise = 5", "max_size"),
        ("timeouts = { wait = '5s' }", "acquire_timeout"),
        ("max_size = 'many'", "integer"),
        ("max_size = -1", "-1"),
        ("exercise_on_return = 'maybe'", "boolean"),
        ("max_age = 30", "30s"),
        ("max_age = ''", "30s"),
        ("max_age = '-5s'", "30s"),
        ("max_age = '1,5s'", "30s"),
        ("max_age = '00:30:00'", "30s"),
        ("max_age = '99999999999999999999s'", "30s"),
        ("max_age = { secs = 5, nanos = 0 }", "30s"),
        ("max_age = '5M'", "minutes"),
        ("warn_held_after = '1M'", "minutes"),
        ("backoff = ['1M']", "minutes"),
        ("backoff = [1, 2]", "2s"),
        ("backoff = '1s,,2s'", "30s"),
        ("backoff = '1s 2s 4s'", "comma"),
    ] {
        let file = File::from_str(&format!("[pool]\n{line}"), Toml);
        let sources = Config::builder().add_source(file).build().unwrap();
        let error = sources
            .try_deserialize::<Settings>()
            .expect_err(line)
            .to_string();
        let key = line.split(' ').next().unwrap();
        assert!(
            error.contains(key) && error.contains(cure),
            "{line}: {error}"
        );
    }
}

#[tokio::test]
async fn a_value_out_of_range_is_an_error_when_the_pool_is_built() {
    let url = format!("postgres://127.0.0.1:{}", testkit::free_port());
    for (line, limit) in [
        ("max_size = 0", "from 1 to 10000"),
        ("min_idle = 11", "above max_size"),
        ("name = ''", "printable"),
        ("idle_timeout = '0s'", "at least 1 ms"),
        ("max_age = '2y'", "at most 365 days"),
        ("backoff = []", "1 to 1000"),
        ("backoff = '0s'", "at least 1 ms"),
    ] {
        let error = PgPool::new(&url, load(Toml, line).expect(line)).expect_err(line);
        assert_eq!(error.kind(), ErrorKind::Config);
        let (error, key) = (error.to_string(), line.split(' ').next().unwrap());
        assert!(
            error.contains(key) && error.contains(limit),
            "{line}: {error}"
        );
    }
}

/// Patroni, with its default times, takes about 35 s to replace a killed leader.
#[test]
fn a_writer_holds_out_for_40_seconds() {
    let default = PoolConfig::default();
    assert_eq!(
        default
            .clone()
            .writable_timeout(std::time::Duration::from_secs(40)),
        default
    );
}
