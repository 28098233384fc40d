//! Spans, as OpenTelemetry exports them. The subscriber is the process's, so this is a program of
//! its own.

use std::sync::LazyLock;
use std::time::Duration;

use mendpool::postgres::Executor;
use mendpool::{Error, PgPool, PoolConfig};
use opentelemetry::trace::{SpanKind, Status, TracerProvider};
use opentelemetry_sdk::trace::{InMemorySpanExporter, SdkTracerProvider, SpanData};
use testkit::{Cluster, Proxy, eventually, free_port};
use tracing::Instrument;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::layer::SubscriberExt;

static EXPORTER: LazyLock<InMemorySpanExporter> = LazyLock::new(|| {
    let exporter = InMemorySpanExporter::default();
    let provider = SdkTracerProvider::builder().with_simple_exporter(exporter.clone());
    let layer = tracing_opentelemetry::layer().with_tracer(provider.build().tracer("test"));
    let filter = Targets::new().with_default(LevelFilter::DEBUG);
    let subscriber = tracing_subscriber::registry().with(filter).with(layer);
    tracing::subscriber::set_global_default(subscriber).unwrap();
    exporter
});

const SECRET: &str = "s3cret";

/// Runs `request` in a span, and returns that one's children, in the order in which they ended.
async fn calls_of(request: impl Future) -> Vec<SpanData> {
    LazyLock::force(&EXPORTER);
    let name = fastrand::u64(..).to_string();
    let span = tracing::info_span!("request", otel.name = name);
    request.instrument(span).await;
    let spans = EXPORTER.get_finished_spans().unwrap();
    assert!(!format!("{spans:?}").contains(SECRET), "{spans:#?}");
    children(spans.iter().find(|span| span.name == name).unwrap())
}

fn children(parent: &SpanData) -> Vec<SpanData> {
    let mut spans = EXPORTER.get_finished_spans().unwrap();
    spans.retain(|span| span.parent_span_id == parent.span_context.span_id());
    spans
}

/// Several values of one field would show with commas between them.
fn fields<const N: usize>(span: &SpanData, keys: [&str; N]) -> [String; N] {
    keys.map(|key| {
        let found = span.attributes.iter().filter(|it| it.key.as_str() == key);
        let values: Vec<_> = found.map(|it| it.value.to_string()).collect();
        values.join(",")
    })
}

fn waited(span: &SpanData) -> f64 {
    fields(span, ["mendpool.wait_seconds"])[0].parse().unwrap()
}

fn pool(url: &str, config: PoolConfig) -> PgPool {
    PgPool::new(url, config.name("orders")).unwrap()
}

const RESULT: [&str; 4] = [
    "mendpool.outcome",
    "mendpool.attempts",
    "db.response.status_code",
    "error.type",
];

#[tokio::test]
async fn a_call_is_a_client_span_that_names_the_server_that_ran_it() {
    let cluster = Cluster::builder().with_templates().start().await;
    let (dead, port) = (free_port(), cluster.port().to_string());
    let url = format!("host=localhost,127.0.0.1 port={dead},{port} user=postgres dbname=template1");
    let db = pool(&url, PoolConfig::default()).scope();
    let db = db.set("app.tenant", SECRET);
    let calls = calls_of(db.query_one("SELECT $1::text", &[&SECRET])).await;

    let [call] = &calls[..] else {
        panic!("{calls:#?}")
    };
    assert_eq!(
        (&*call.name, &call.span_kind),
        ("query_one", &SpanKind::Client)
    );
    assert_eq!(call.status, Status::Unset);
    let server = [
        "db.system.name",
        "db.namespace",
        "server.address",
        "server.port",
    ];
    assert_eq!(
        fields(call, server),
        ["postgresql", "template1", "127.0.0.1", &port]
    );
    let work = ["db.client.connection.pool.name", "db.query.text"];
    assert_eq!(fields(call, work), ["orders", "SELECT $1::text"]);
    assert_eq!(fields(call, RESULT), ["ok", "1", "", ""]);
}

#[tokio::test]
async fn an_error_shows_its_code_and_outcome_but_no_value() {
    let cluster = Cluster::start().await;
    let link = Proxy::start(cluster.addr()).await;
    let pool = pool(&link.url(), PoolConfig::default());
    let calls = calls_of(async {
        let quoted = pool.query("SELECT $1::text::int", &[&SECRET]).await;
        assert!(quoted.unwrap_err().to_string().contains(SECRET));
        let refused = pool.scope().set("work_mem", SECRET);
        refused.execute("SELECT 1", &[]).await.unwrap_err();
        link.drop_reply_to(b"needle");
        let lost = pool.batch_execute("CREATE TABLE needle ()");
        lost.await.unwrap_err();
        link.drop_reply_to(b"needle");
        let repeated = pool.scope().idempotent();
        repeated.batch_execute("SELECT 'needle'").await.unwrap();
    });
    let calls = calls.await;
    let results: Vec<_> = calls.iter().map(|call| fields(call, RESULT)).collect();
    let expected = [
        ["not_applied", "1", "22P02", "22P02"],
        ["not_applied", "1", "22023", "22023"],
        ["unknown", "1", "", "OutcomeUnknown"],
        ["ok", "2", "", ""],
    ];
    assert_eq!(results, expected);
    assert_eq!(calls[0].status, Status::error(""));
    assert!(calls[3].events.iter().any(|event| event.name == "retrying"));
}

#[tokio::test]
async fn the_wait_shows_however_the_call_ends() {
    const WAIT: Duration = Duration::from_millis(200);
    let port = free_port();
    let url = format!("postgres://app@127.0.0.1:{port}/shop");
    let pool = pool(&url, PoolConfig::default());
    let calls = calls_of(async {
        let limited = pool.scope().timeout(WAIT);
        limited.execute("SELECT 1", &[]).await.unwrap_err();
        let _ = tokio::time::timeout(WAIT, pool.execute("SELECT 1", &[])).await;
    });
    let calls = calls.await;
    assert_eq!(
        fields(&calls[0], RESULT),
        ["not_applied", "0", "", "TimedOut"]
    );
    assert_eq!(fields(&calls[1], RESULT), ["cancelled", "0", "", ""]);
    for call in &calls {
        assert_eq!(fields(call, ["server.port"]), [port.to_string()]);
        assert!(waited(call) > 0.1, "{call:#?}");
    }
}

#[tokio::test]
async fn a_transactions_statements_are_its_children() {
    let cluster = Cluster::start().await;
    let pool = pool(&cluster.url(), PoolConfig::default());
    pool.create_commit_table().await.unwrap();
    let db = pool.scope().exactly_once();
    let calls = calls_of(async {
        let work = db.transaction(async |tx| {
            let failed = tx.savepoint(async |tx| tx.execute("SELECT 1/0", &[]).await);
            failed.await.unwrap_err();
            tx.batch_execute("SELECT 2").await?;
            Ok::<_, Error>(())
        });
        work.await.unwrap();
        db.execute("SELECT 3", &[]).await.unwrap();
    });
    let calls = calls.await;
    assert_eq!(
        [&*calls[0].name, &*calls[1].name],
        ["transaction", "execute"]
    );
    let keys = ["db.query.text", "db.response.status_code", "db.system.name"];
    let statements = children(&calls[0]);
    let statements: Vec<_> = statements.iter().map(|it| fields(it, keys)).collect();
    let expected = [
        ["SELECT ?/?", "22012", "postgresql"],
        ["SELECT ?", "", "postgresql"],
    ];
    assert_eq!(statements, expected);
    assert!(children(&calls[1]).is_empty());
}

#[tokio::test]
async fn a_read_names_its_replica_and_the_pools_own_chores_have_no_span() {
    let primary = Cluster::start().await;
    let standby = primary.standby().await;
    let replicas = pool(&standby.url(), PoolConfig::default().max_size(1));
    let pool = PgPool::new(&primary.url(), PoolConfig::default().name("sampled")).unwrap();
    let reads = pool.scope().replicas(&replicas);
    for reads in [
        reads.clone().max_lag(Duration::from_secs(60)),
        reads.shared(),
    ] {
        let on_replica = || async {
            let mut is_replica = false;
            let calls = calls_of(async {
                let row = reads.query_one("SELECT pg_is_in_recovery()", &[]).await;
                is_replica = row.unwrap().get(0);
            });
            let [port] = fields(&calls.await[0], ["server.port"]);
            assert_eq!(port == standby.port().to_string(), is_replica);
            is_replica
        };
        eventually("the replica serves a read", on_replica).await;
    }
    let spans = EXPORTER.get_finished_spans().unwrap();
    assert!(!spans.iter().any(|span| span.name == "position"));
}

#[tokio::test]
async fn sql_is_shown_without_its_literals_and_up_to_its_limit() {
    let cluster = Cluster::start().await;
    let long = format!("SELECT{}", " current_user,".repeat(500)) + " 1";
    let role = format!("CREATE ROLE app PASSWORD '{SECRET}'");
    let quoted = format!("ALTER ROLE app PASSWORD $p${SECRET}$p$");
    let hidden = format!("SELECT md5(E'\\'{SECRET}'), 1 /* {SECRET} */ AS password");
    let config = PoolConfig::default;
    for (config, sql, shown) in [
        (config(), &*long, &long[..2048]),
        (
            config().max_traced_sql(15),
            "SELECT 1 AS éé",
            "SELECT ? AS é",
        ),
        (config().max_traced_sql(0), "SELECT 1", ""),
        (config(), &role, "CREATE ROLE app PASSWORD ?"),
        (config(), &quoted, "ALTER ROLE app PASSWORD ?"),
        (config(), &hidden, "SELECT md5(?), ? AS password"),
    ] {
        let calls = calls_of(pool(&cluster.url(), config).batch_execute(sql)).await;
        let keys = ["db.query.text", "mendpool.outcome"];
        assert_eq!(fields(&calls[0], keys), [shown, "ok"]);
    }
}
