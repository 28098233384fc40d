//! The service's binary, against a real server.

use std::net::SocketAddr;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use testkit::{Cluster, Mode, Proxy, Scrape, Shutdown, eventually, free_port, http_get, http_post};
use tokio::process::{Child, Command};
use tokio::task::JoinHandle;

const ORDERS: &str = "SELECT count(*) FROM orders";
const RECORDED: &str = "SELECT EXISTS (TABLE stock_history)";
const RESUMING: Mode = Mode::Reject {
    code: "57P03",
    message: "the database system is starting up",
};

struct Service {
    addr: SocketAddr,
    process: Child,
}

impl Service {
    fn spawn(url: &str) -> Self {
        Self::with_timeout(url, 60)
    }

    fn with_timeout(url: &str, seconds: u64) -> Self {
        let addr = SocketAddr::from(([127, 0, 0, 1], free_port()));
        let process = Command::new(env!("CARGO_BIN_EXE_service-example"))
            .env_clear()
            .env("DATABASE_URL", url)
            .env("LISTEN", addr.to_string())
            .env("TIMEOUT_SECONDS", seconds.to_string())
            .kill_on_drop(true)
            .spawn()
            .unwrap();
        Self { addr, process }
    }

    /// 0 stands for a closed port.
    async fn readiness_becomes(&self, status: u16) {
        eventually(&format!("/ready gives {status}"), || async {
            http_get(self.addr, "/ready").await.0 == status
        })
        .await;
    }

    async fn stock_becomes(&self, list: &str) {
        eventually(&format!("/stock gives {list:?}"), || async {
            http_get(self.addr, "/stock").await == (200, list.to_owned())
        })
        .await;
    }

    async fn metric(&self, name: &str, labels: &[(&str, &str)]) -> Option<f64> {
        Scrape::parse(&http_get(self.addr, "/metrics").await.1).value(name, labels)
    }

    fn terminate(&self) {
        let pid = Pid::from_raw(self.process.id().unwrap().cast_signed());
        kill(pid, Signal::SIGTERM).unwrap();
    }

    async fn exits_with_success(&mut self) -> bool {
        let exit = tokio::time::timeout(std::time::Duration::from_secs(60), self.process.wait());
        exit.await.unwrap().unwrap().success()
    }

    async fn assert_live_but_starting(&self) {
        self.readiness_becomes(503).await;
        assert_eq!(http_get(self.addr, "/live").await.0, 200);
        let starting = (503, "starting: try again\n".to_owned());
        assert_eq!(http_get(self.addr, "/stock").await, starting);
        assert_eq!(self.order("kettle").await.unwrap(), starting);
    }

    fn order(&self, item: &str) -> JoinHandle<(u16, String)> {
        let (addr, path) = (self.addr, format!("/orders/{item}"));
        tokio::spawn(async move { http_post(addr, &path, "").await })
    }
}

async fn blocked_on_locks(cluster: &Cluster, sessions: usize) {
    let sql = format!("SELECT count(*) = {sessions} FROM pg_locks WHERE NOT granted");
    eventually("they wait for a lock", || cluster.value(&sql)).await;
}

async fn recorded(cluster: &Cluster) {
    eventually("a leader records the stock", || cluster.value(RECORDED)).await;
}

#[tokio::test]
async fn service_migrates_once_a_paused_database_resumes() {
    let cluster = Cluster::start().await;
    let proxy = Proxy::start(cluster.addr()).await;
    proxy.on_connect(RESUMING);
    let services = [0, 1].map(|_| Service::spawn(&proxy.url()));
    eventually("dials fail", || async { proxy.attempts() > 6 }).await;

    // An uncommitted table holds up the first instance, so that the two overlap.
    let blocker = cluster.client().await;
    blocker
        .batch_execute("BEGIN; CREATE TABLE stock ()")
        .await
        .unwrap();
    proxy.on_connect(Mode::Forward);
    blocked_on_locks(&cluster, 2).await;
    for service in &services {
        service.assert_live_but_starting().await;
    }
    blocker.batch_execute("ROLLBACK").await.unwrap();
    for service in &services {
        service.readiness_becomes(200).await;
    }
    let applied = "SELECT array_agg(version ORDER BY version) FROM refinery_schema_history";
    assert_eq!(cluster.value::<Vec<i32>>(applied).await, [1, 2, 3]);

    for status in [201, 201, 409] {
        assert_eq!(services[0].order("kettle").await.unwrap().0, status);
    }
    let labels = [("pool", "shop"), ("method", "transaction")];
    let calls = services[0].metric("mendpool_call_seconds_count", &labels);
    assert_eq!(calls.await, Some(3.0));
}

#[tokio::test]
async fn service_listens_while_the_database_is_down_at_its_start() {
    let cluster = Cluster::start().await;
    cluster.stop(Shutdown::Fast).await;
    let [patient, mut stopped] = [0, 1].map(|_| Service::spawn(&cluster.url()));
    let mut misconfigured = Service::spawn(&format!("{}_missing", cluster.url()));
    for service in [&patient, &stopped, &misconfigured] {
        service.assert_live_but_starting().await;
    }
    stopped.terminate();
    assert!(stopped.exits_with_success().await);

    cluster.start_again().await;
    patient.readiness_becomes(200).await;
    patient.stock_becomes("kettle 2\nteapot 5\n").await;
    assert_eq!(cluster.value::<i64>(ORDERS).await, 0);
    assert!(!misconfigured.exits_with_success().await);
}

#[tokio::test]
async fn service_invites_a_retry_only_of_what_took_no_effect() {
    let cluster = Cluster::start().await;
    let proxy = Proxy::start(cluster.addr()).await;
    let service = Service::with_timeout(&proxy.url(), 5);
    service.readiness_becomes(200).await;
    recorded(&cluster).await;

    let blocker = cluster.client().await;
    blocker.batch_execute("BEGIN; LOCK stock").await.unwrap();
    let (order, list) = (service.order("teapot"), || http_get(service.addr, "/stock"));
    let (first, second) = tokio::join!(list(), list());
    for reply in [order.await.unwrap(), first, second] {
        assert_eq!(reply, (503, "not done: try again\n".to_owned()));
    }
    let forbid = "ALTER TABLE stock ADD CHECK (item <> 'kettle') NOT VALID; COMMIT";
    blocker.batch_execute(forbid).await.unwrap();
    let refused = service.order("kettle").await.unwrap();
    assert_eq!(refused, (500, "not done\n".to_owned()));
    assert_eq!(cluster.value::<i64>(ORDERS).await, 0);

    // The reply to COMMIT is lost, and no new connection can find out what became of it.
    blocker.batch_execute("BEGIN; LOCK orders").await.unwrap();
    let order = service.order("teapot");
    blocked_on_locks(&cluster, 1).await;
    proxy.on_connect(RESUMING);
    proxy.drop_reply_to(b"; COMMIT AND CHAIN");
    blocker.batch_execute("COMMIT").await.unwrap();
    let perhaps = "perhaps done: check before trying again\n".to_owned();
    assert_eq!(order.await.unwrap(), (500, perhaps));
    assert_eq!(cluster.value::<i64>(ORDERS).await, 1);
}

#[tokio::test]
async fn service_is_unready_in_an_outage_and_never_doubles_an_order() {
    let cluster = Cluster::start().await;
    let proxy = Proxy::start(cluster.addr()).await;
    let service = Service::spawn(&proxy.url());
    service.readiness_becomes(200).await;
    recorded(&cluster).await;
    // The start-up and the job borrow four times, and may find a connection still being checked.
    // The listener and the leader have one each.
    assert!(proxy.attempts() <= 6, "only the start-up connected");

    let blocker = cluster.client().await;
    blocker.batch_execute("BEGIN; LOCK orders").await.unwrap();
    let interrupted = service.order("teapot");
    blocked_on_locks(&cluster, 1).await;
    proxy.on_connect(RESUMING);
    proxy.cut();
    service.readiness_becomes(503).await;
    blocker.batch_execute("COMMIT").await.unwrap();
    proxy.on_connect(Mode::Forward);
    assert_eq!(interrupted.await.unwrap().0, 201);
    service.readiness_becomes(200).await;

    proxy.drop_reply_to(b"; COMMIT AND CHAIN");
    let (status, body) = service.order("teapot").await.unwrap();
    let newest: i64 = cluster.value("SELECT max(id) FROM orders").await;
    assert_eq!((status, body), (201, format!("order {newest}\n")));
    assert_eq!(cluster.value::<i64>(ORDERS).await, 2);
    let remaining = "SELECT remaining FROM stock WHERE item = 'teapot'";
    assert_eq!(cluster.value::<i32>(remaining).await, 3);
}

#[tokio::test]
async fn service_answers_open_requests_before_it_exits() {
    let cluster = Cluster::start().await;
    let proxy = Proxy::start(cluster.addr()).await;
    let mut service = Service::spawn(&proxy.url());
    service.readiness_becomes(200).await;
    let blocker = cluster.client().await;
    blocker.batch_execute("BEGIN; LOCK orders").await.unwrap();
    let open = service.order("teapot");
    blocked_on_locks(&cluster, 1).await;

    service.terminate();
    service.readiness_becomes(0).await;
    blocker.batch_execute("COMMIT").await.unwrap();
    assert_eq!(open.await.unwrap().0, 201);
    assert!(service.exits_with_success().await);
    assert_eq!(cluster.value::<i64>(ORDERS).await, 1);
    eventually(
        "the migrations' and the order's sessions say goodbye",
        || async { proxy.terminates() >= 2 && proxy.open() == 0 },
    )
    .await;
}

#[tokio::test]
async fn service_caches_the_stock_until_it_changes_or_may_have() {
    let cluster = Cluster::start().await;
    let proxy = Proxy::start(cluster.addr()).await;
    let (reader, seller) = (Service::spawn(&proxy.url()), Service::spawn(&cluster.url()));
    reader.stock_becomes("kettle 2\nteapot 5\n").await;
    let unannounced = "SET session_replication_role = replica; UPDATE stock SET remaining = 9";
    cluster.sql(unannounced).await;
    let cached = http_get(reader.addr, "/stock").await.1;
    assert_eq!(cached, "kettle 2\nteapot 5\n");

    seller.readiness_becomes(200).await;
    assert_eq!(seller.order("kettle").await.unwrap().0, 201);
    reader.stock_becomes("kettle 8\nteapot 9\n").await;

    proxy.on_connect(RESUMING);
    proxy.cut();
    assert_eq!(seller.order("teapot").await.unwrap().0, 201);
    proxy.on_connect(Mode::Forward);
    reader.stock_becomes("kettle 8\nteapot 8\n").await;
}

#[tokio::test]
async fn service_runs_its_job_on_one_instance_and_hands_it_on() {
    let cluster = Cluster::start().await;
    let leader = Service::spawn(&cluster.url());
    leader.readiness_becomes(200).await;
    recorded(&cluster).await;
    cluster.sql("TRUNCATE stock_history").await;

    let follower = Service::spawn(&cluster.url());
    follower.readiness_becomes(200).await;
    eventually("it listens, and stands for leader", || async {
        follower.metric("mendpool_dedicated_connections", &[]).await == Some(2.0)
    })
    .await;
    assert!(!cluster.value::<bool>(RECORDED).await);
    leader.terminate();
    recorded(&cluster).await;
}
