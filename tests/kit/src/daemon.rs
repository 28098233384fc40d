use std::path::Path;
use std::process::Command;

use nix::sys::signal::Signal;

use crate::process::{Server, run, unprivileged};
use crate::{eventually, programs};

/// A private folder for any other server, which never outlives the test.
pub struct Daemon(Server);

impl Default for Daemon {
    fn default() -> Self {
        Self(Server::new(Signal::SIGKILL))
    }
}

impl Daemon {
    pub fn dir(&self) -> &Path {
        self.0.dir()
    }

    pub fn write(&self, name: &str, contents: &str) {
        self.0.write(name, contents);
    }

    /// Runs a program in the folder, to its successful end.
    pub async fn prepare(&self, program: &str, args: &[&str]) {
        run(self.command(program, args)).await;
    }

    /// Starts the server in the folder, and waits until it is `ready`.
    pub async fn start(&self, program: &str, args: &[&str], ready: impl AsyncFn() -> bool) {
        self.0.spawn(self.command(program, args));
        eventually(program, || async {
            self.0.assert_running();
            ready().await
        })
        .await;
    }

    pub async fn kill(&self) {
        self.0.stop(Signal::SIGKILL).await;
    }

    fn command(&self, program: &str, args: &[&str]) -> Command {
        let mut command = unprivileged(programs::program(program));
        // A starting MariaDB deletes the temporary tables that it finds, even another's.
        command.env("TMPDIR", self.dir());
        command.current_dir(self.dir()).args(args);
        command
    }
}
