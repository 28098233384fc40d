//! Running a server so that it never outlives its test.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::{Pid, Uid, User};
use parking_lot::Mutex;

use crate::eventually;
use crate::pgrep::children;

const UNDER_ROOT: &str =
    "under root, the user nobody must be able to run the servers: scripts/test sees to that";

/// Who runs the servers when we are root, as which they refuse to run.
pub(crate) static SERVER_USER: LazyLock<Option<User>> = LazyLock::new(|| {
    let nobody = || {
        User::from_name("nobody")
            .ok()
            .flatten()
            .expect("no user named nobody")
    };
    Uid::effective().is_root().then(nobody)
});

/// A command for the servers' user, unaffected by the developer's `PG*` variables.
pub(crate) fn unprivileged(program: impl AsRef<OsStr>) -> Command {
    let mut command = isolated(program);
    if let Some(user) = &*SERVER_USER {
        command.uid(user.uid.as_raw()).gid(user.gid.as_raw());
    }
    command
}

pub(crate) fn isolated(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    for (name, _) in std::env::vars_os() {
        if name.as_encoded_bytes().starts_with(b"PG") {
            command.env_remove(name);
        }
    }
    command
        .env("LC_ALL", "C")
        .current_dir("/")
        .stdin(Stdio::null());
    command
}

/// Runs a command that must succeed, and returns what it printed.
pub(crate) async fn run(command: Command) -> String {
    let shown = format!("{command:?}");
    let output = tokio::process::Command::from(command)
        .kill_on_drop(true)
        .output()
        .await;
    let output = output.unwrap_or_else(|error| panic!("{shown}: {error} ({UNDER_ROOT})"));
    assert!(
        output.status.success(),
        "{shown}: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8_lossy(&output.stdout).into_owned()
}

/// Runs a shell script when dropped, or when this process dies in any way: either closes its pipe.
pub(crate) struct Janitor(Child);

impl Janitor {
    pub(crate) fn new(script: &str, args: &[&OsStr]) -> Self {
        let shell = Command::new("sh")
            .args(["-c", &format!("read -r _; {script}"), "janitor"])
            .args(args)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0) // Ctrl-C must not reach it.
            .spawn();
        Self(shell.expect("start sh"))
    }
}

impl Drop for Janitor {
    fn drop(&mut self) {
        let _ = self.0.wait(); // Closes the pipe first.
    }
}

/// A private folder, and the server that may be running in it.
pub(crate) struct Server {
    dir: PathBuf,
    quit: Signal,
    child: Mutex<Option<Child>>,
    frozen: Mutex<Vec<Pid>>,
    _janitor: Janitor,
}

impl Server {
    /// `quit` is the signal that ends this kind of server at once.
    pub(crate) fn new(quit: Signal) -> Self {
        // Not TMPDIR, which may be closed to the servers' user, or too long for a socket's path.
        let parent = std::env::var_os("TESTKIT_DIR").unwrap_or("/tmp".into());
        Self::new_in(parent.as_ref(), quit)
    }

    pub(crate) fn new_in(parent: &Path, quit: Signal) -> Self {
        let dir = tempfile::Builder::new()
            .prefix("mendpool-")
            .tempdir_in(parent);
        let dir = dir.expect("create the server's folder").keep();
        hand_over(&dir, 0o700);
        // Deleting can take seconds on a busy disk, so `drop` waits only for the move.
        let script = r#"kill -s CONT $(cat "$1.frozen")
            for pid in $(cat "$1.pid"); do
                kill -s "$2" $pid && sleep 2
                kill -s KILL -- -$pid
            done
            mv "$1" "$1.gone"
            rm -rf "$1.gone" "$1.pid" "$1.frozen" &"#;
        let signal = quit.as_str().trim_start_matches("SIG");
        let _janitor = Janitor::new(script, &[dir.as_ref(), signal.as_ref()]);
        Self {
            dir,
            quit,
            child: Mutex::default(),
            frozen: Mutex::default(),
            _janitor,
        }
    }

    pub(crate) fn dir(&self) -> &Path {
        &self.dir
    }

    /// Writes a file that only the server can read.
    pub(crate) fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        let path = self.dir.join(name);
        fs::write(&path, contents).unwrap_or_else(|error| panic!("write {path:?}: {error}"));
        hand_over(&path, 0o600);
    }

    pub(crate) fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.dir.join("log")).unwrap_or_default()).into_owned()
    }

    pub(crate) fn spawn(&self, mut command: Command) {
        assert!(!self.is_running(), "the server is already running");
        let log = File::options()
            .create(true)
            .append(true)
            .open(self.dir.join("log"));
        let child = command
            .stdout(Stdio::null())
            .stderr(log.expect("open the log"))
            .spawn();
        let child = child.unwrap_or_else(|error| panic!("{command:?}: {error} ({UNDER_ROOT})"));
        self.tell_janitor("pid", &[pid_of(&child)]);
        *self.child.lock() = Some(child);
    }

    pub(crate) fn assert_running(&self) {
        assert!(
            self.is_running(),
            "the server is not running; its log:\n{}",
            self.log()
        );
    }

    pub(crate) async fn stop(&self, signal: Signal) {
        // Signalled first, so that a frozen server does nothing more once it is thawed.
        self.signal(signal);
        self.thaw();
        eventually("the server stops", || async { !self.signal(signal) }).await;
    }

    /// False once the server has ended. Call it until then: a postmaster that is signalled just
    /// before it sleeps may not look at its children again for a minute.
    fn signal(&self, signal: Signal) -> bool {
        self.pid().inspect(|&pid| _ = kill(pid, signal)).is_some()
    }

    pub(crate) fn kill_child(&self, pid: Pid) {
        assert!(
            children(self.pid().expect("the server is not running")).contains(&pid),
            "{pid} is no process of this server"
        );
        kill(pid, Signal::SIGKILL).expect("kill the process");
    }

    pub(crate) fn freeze(&self) {
        self.freeze_family(self.pid().expect("the server is not running"));
    }

    /// Suspends one of this server's processes, and its children.
    pub(crate) fn freeze_family(&self, parent: Pid) {
        let mut frozen = self.frozen.lock();
        let mut stop = |pids: Vec<Pid>| {
            frozen.extend(&pids);
            self.tell_janitor("frozen", &frozen);
            for pid in pids {
                let _ = kill(pid, Signal::SIGSTOP); // It may just have ended.
            }
        };
        // The parent first, so that it forks no more.
        stop(vec![parent]);
        stop(children(parent));
    }

    pub(crate) fn thaw(&self) {
        self.release_frozen(Signal::SIGCONT);
    }

    pub(crate) fn kill_frozen(&self) {
        self.release_frozen(Signal::SIGKILL);
    }

    fn release_frozen(&self, signal: Signal) {
        for pid in self.frozen.lock().drain(..).rev() {
            let _ = kill(pid, signal);
        }
        self.tell_janitor("frozen", &[]);
    }

    fn is_running(&self) -> bool {
        self.pid().is_some()
    }

    pub(crate) fn pid(&self) -> Option<Pid> {
        let mut child = self.child.lock();
        if let Some(ended) = child.take_if(|child| !matches!(child.try_wait(), Ok(None))) {
            // A server that was given a process group of its own leaves no child behind.
            let _ = killpg(pid_of(&ended), Signal::SIGKILL);
            self.tell_janitor("pid", &[]);
        }
        child.as_ref().map(pid_of)
    }

    /// These lists lie beside the folder, where the servers' user cannot change them.
    fn tell_janitor(&self, list: &str, pids: &[Pid]) {
        let pids: Vec<_> = pids.iter().map(Pid::to_string).collect();
        let _ = fs::write(self.dir.with_extension(list), pids.join(" "));
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.thaw();
        let mut since = Instant::now();
        while self.signal(self.quit) {
            // PostgreSQL waits a minute for a late client to log in, which one on this thread cannot.
            if since.elapsed() > Duration::from_secs(1) {
                for child in self.pid().map(children).unwrap_or_default() {
                    let _ = kill(child, Signal::SIGKILL);
                }
                since = Instant::now();
            }
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}

fn pid_of(child: &Child) -> Pid {
    Pid::from_raw(child.id().cast_signed())
}

fn hand_over(path: &Path, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).expect("set permissions");
    if let Some(user) = &*SERVER_USER {
        chown(path, Some(user.uid.as_raw()), Some(user.gid.as_raw())).expect("change the owner");
    }
}

#[cfg(test)]
mod tests {
    use std::io::read_to_string;

    use super::*;

    #[tokio::test]
    async fn a_server_with_a_process_group_leaves_no_child_behind() {
        let server = Server::new(Signal::SIGKILL);
        // The pipe ends once no process holds it.
        let (pipe, held) = std::io::pipe().unwrap();
        let mut command = Command::new("sh");
        command.args(["-c", "exec 3<&0; sleep 90 & echo forked >&2; wait"]);
        command.stdin(held).process_group(0);
        server.spawn(command);
        eventually("it forks", || async { server.log().contains("forked") }).await;
        drop(server);
        let end = std::thread::spawn(|| read_to_string(pipe));
        eventually("its child ends", || async { end.is_finished() }).await;
    }
}
