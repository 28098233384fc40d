//! librdkafka's mock cluster, inside a `kcat` process.

use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};

use testkit::eventually;

pub struct MockCluster {
    pub brokers: Vec<SocketAddr>,
    kcat: Child,
    log: Arc<Mutex<Vec<String>>>,
}

impl MockCluster {
    pub async fn start(brokers: usize) -> Self {
        // A producer lives until its input closes, so it cannot outlast the tests.
        let mut kcat = Command::new(testkit::program("kcat"))
            .args(["-P", "-t", "unused", "-b", "", "-d", "mock", "-X"])
            .arg(format!("test.mock.num.brokers={brokers}"))
            .stdin(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .expect("kcat must be installed");
        let lines = BufReader::new(kcat.stderr.take().unwrap()).lines();
        let log = Arc::new(Mutex::new(Vec::new()));
        let sink = log.clone();
        std::thread::spawn(move || {
            for line in lines.map_while(Result::ok) {
                sink.lock().unwrap().push(line);
            }
        });
        let mut cluster = Self {
            brokers: Vec::new(),
            kcat,
            log,
        };
        eventually("kcat names its brokers", async || {
            cluster.announced().is_some()
        })
        .await;
        cluster.brokers = cluster.announced().unwrap();
        cluster
    }

    /// How many requests the brokers have logged under a name such as `MetadataRequestV1`.
    pub fn received(&self, request: &str) -> usize {
        let needle = format!("Received {request} ");
        let log = self.log.lock().unwrap();
        log.iter().filter(|line| line.contains(&needle)).count()
    }

    fn announced(&self) -> Option<Vec<SocketAddr>> {
        let log = self.log.lock().unwrap();
        let (_, list) = log
            .iter()
            .find_map(|line| line.split_once("replaced with "))?;
        list.split(',').map(|broker| broker.parse().ok()).collect()
    }
}

impl Drop for MockCluster {
    fn drop(&mut self) {
        let _ = self.kcat.kill();
        let _ = self.kcat.wait();
    }
}
