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

/// Two thirds of the files are those of `template0` and `template1`, which few tests need.
const DROP_TEMPLATES: &str = "\
UPDATE pg_database SET datistemplate = false
DROP DATABASE template0
DROP DATABASE template1
";

pub(super) async fn copy_to(data: &Path, with_templates: bool) {
    static WHOLE: OnceCell<PathBuf> = OnceCell::const_new();
    static LEAN: OnceCell<PathBuf> = OnceCell::const_new();
    let template = match with_templates {
        true => WHOLE.get_or_init(|| find_or_build("")).await,
        false => LEAN.get_or_init(|| find_or_build(DROP_TEMPLATES)).await,
    };
    let mut copy = unprivileged("cp");
    copy.arg("-Rp").arg(template).arg(data);
    run(copy).await;
}

pub(super) async fn initdb(data: &Path) {
    let mut initdb = unprivileged(programs::postgres("initdb"));
    initdb.args(INITDB_OPTIONS).arg(data);
    run(initdb).await;
}

/// `sql` runs after `initdb`, a statement to a line.
async fn find_or_build(sql: &str) -> PathBuf {
    let mut version = unprivileged(programs::postgres("initdb"));
    version.arg("--version");
    let mut key = DefaultHasher::new();
    (run(version).await, INITDB_OPTIONS, sql).hash(&mut key);
    let owner = SERVER_USER
        .as_ref()
        .map_or_else(Uid::effective, |user| user.uid);
    let template = PathBuf::from(format!("/tmp/mendpool-template-{owner}-{:x}", key.finish()));

    if !template.exists() {
        // On the template's file system, for the move.
        let scratch = Server::new_in("/tmp".as_ref(), Signal::SIGKILL);
        let data = scratch.dir().join("data");
        initdb(&data).await;
        scratch.write("sql", sql);
        let mut single = unprivileged(programs::postgres("postgres"));
        single.args(["--single", "-F", "--exit_on_error=on", "--min_wal_size=2MB"]);
        single.arg("-D").arg(&data).arg("postgres");
        single.stdin(fs::File::open(scratch.dir().join("sql")).expect("open the statements"));
        run(single).await;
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
