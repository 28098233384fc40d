//! Finding the processes that a server has started.

use std::path::Path;
use std::process::Command;

use nix::unistd::Pid;

use crate::programs;

/// PostgreSQL gives each child a session of its own, so no process group holds them all.
pub(crate) fn children(parent: Pid) -> Vec<Pid> {
    pgrep(&["-P", &parent.to_string()])
}

/// The server of a data directory. Its pid file outlasts a SIGKILL, so the process that the file
/// names must also have the directory on its command line.
pub(crate) fn postmaster(data: &Path) -> Option<Pid> {
    let data = data.display().to_string();
    pgrep(&["-F", &format!("{data}/postmaster.pid"), "-f", &data]).pop()
}

fn pgrep(args: &[&str]) -> Vec<Pid> {
    let found = Command::new(programs::program("pgrep")).args(args).output();
    String::from_utf8_lossy(&found.expect("run pgrep").stdout)
        .lines()
        .map(|pid| Pid::from_raw(pid.parse().expect("a process id")))
        .collect()
}
