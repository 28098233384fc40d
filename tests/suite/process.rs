//! A part of a test that needs a process of its own.

use std::process::Stdio;

use tokio::process::{Child, Command};

use crate::support::ends;

const ARGUMENT: &str = "MENDPOOL_TEST_ARGUMENT";

pub struct Process(Child);

impl Process {
    /// Runs `test` again in a new process, where [`argument`](Self::argument) tells it apart.
    pub fn start(test: &str, argument: &str) -> Self {
        Self::start_under(&[], test, argument)
    }

    /// The same, through a command such as `unshare`.
    pub fn start_under(wrapper: &[&str], test: &str, argument: &str) -> Self {
        let mut command = Command::new("env");
        command.args(wrapper).arg(std::env::current_exe().unwrap());
        command
            .args(["--include-ignored", "--exact", test])
            .env(ARGUMENT, argument);
        command.stdout(Stdio::piped()).kill_on_drop(true);
        Self(command.spawn().unwrap())
    }

    pub fn argument() -> Option<String> {
        std::env::var(ARGUMENT).ok()
    }

    pub async fn signal(&self, name: &str) {
        let pid = self.0.id().unwrap().to_string();
        let kill = Command::new(testkit::program("kill"))
            .args(["-s", name, &pid])
            .status();
        assert!(kill.await.unwrap().success());
    }

    pub async fn assert_passes(self) {
        let output = ends(self.0.wait_with_output()).await.unwrap();
        let report = String::from_utf8_lossy(&output.stdout);
        assert!(report.contains("ok. 1 passed"), "{report}");
    }
}
