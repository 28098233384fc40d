//! `initdb` takes seconds and a copy takes far less, so its result is kept between runs.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::sys::signal::Signal;
use nix::unistd::Uid;
use tokio::sync::OnceCell;

use crate::process::{SERVER_USER, Server, run, unprivileged};
use crate::programs;

const INITDB_OPTIONS: [&str; 6] = [
    "--username=postgres",
    "--auth=trust",
    "--encoding=UTF8",
    "--no-locale",
    "--no-sync",
    "--wal-segsize=1",
];

pub(super) async fn copy_to(data: &Path) {
    static TEMPLATE: OnceCell<PathBuf> = OnceCell::const_new();
    let mut copy = unprivileged("cp");
    copy.arg("-Rp")
        .arg(TEMPLATE.get_or_init(find_or_build).await)
        .arg(data);
    run(copy).await;
}

pub(super) async fn initdb(data: &Path) {
    let mut initdb = unprivileged(programs::postgres("initdb"));
    initdb.args(INITDB_OPTIONS).arg(data);
    run(initdb).await;
}

async fn find_or_build() -> PathBuf {
    let program = programs::postgres("initdb");
    let mut version = unprivileged(&program);
    version.arg("--version");
    let mut key = DefaultHasher::new();
    (run(version).await, &program, INITDB_OPTIONS).hash(&mut key);
    let owner = SERVER_USER
        .as_ref()
        .map_or_else(Uid::effective, |user| user.uid);
    let template = PathBuf::from(format!("/tmp/mendpool-template-{owner}-{:x}", key.finish()));

    if !template.exists() {
        let scratch = Server::new(Signal::SIGKILL);
        let data = scratch.dir().join("data");
        initdb(&data).await;
        // Atomic. It fails if another process was first, whose template is as good.
        let _ = fs::rename(data, &template);
    }
    let found = fs::symlink_metadata(&template).expect("the template is in place");
    assert_eq!(
        found.uid(),
        owner.as_raw(),
        "{template:?} belongs to another user"
    );
    template
}
