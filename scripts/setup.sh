# shellcheck shell=bash
# Sourced by the other scripts: puts the programs that they need within reach, and keeps what needs
# root away from the machine's own network and processes.

cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit
PATH=$PATH:${CARGO_HOME:-$HOME/.cargo}/bin:/usr/local/sbin:/usr/sbin:/sbin
# Every pool heeds these, and they are not meant for the throwaway servers.
unset "${!PGSSL@}" "${!PGREQUIRE@}" PGCHANNELBINDING PGGSSENCMODE PGPASSFILE

# The benchmarks have no tests, and their peers need a newer compiler than the crate does.
cargo_test=(cargo test --locked --workspace --exclude bench --features "mendpool/diesel mendpool/serde")

say() { printf '%s\n' "$*" >&2; }
fail() { say "$*"; exit 1; }
is_root() { [[ $EUID == 0 ]]; }

# Whether every user may pass through the folders down to this one.
is_open() (
    cd -P "$1" || exit
    while [[ $(find . -maxdepth 0 -perm -001) ]]; do
        [[ $PWD != / ]] || exit 0
        cd ..
    done
    exit 1
)

# Makes sure of Cargo, a C compiler, PostgreSQL and the given programs. Call it once, and do not
# `exec` afterwards: it may leave a folder to delete at exit.
require() {
    local tools=$PWD/target/tools postgres dir
    command -v cargo >/dev/null ||
        fail "Cargo was not found. Install Rust (https://rustup.rs), then run this again."
    [[ -z ${PG_BINDIR:-} ]] || scripts/tools/find postgres >/dev/null ||
        fail "PG_BINDIR is $PG_BINDIR, which lacks postgres, initdb, pg_basebackup or psql."
    scripts/tools/fetch cc postgres "$@"

    # Under root the user nobody runs the servers, and cannot reach a checkout in a place like /root.
    if is_root && [[ -d $tools ]] && ! is_open "$tools"; then
        tools_copy=$(mktemp -d /tmp/mendpool-tools-XXXXXX)
        trap 'rm -rf "$tools_copy"' EXIT
        cp -Rp "$tools/." "$tools_copy"
        chmod 755 "$tools_copy"
        tools=$tools_copy
    fi
    for dir in "$tools"/*/bin; do
        [[ ! -d $dir ]] || PATH=$PATH:$dir
    done

    postgres=$(scripts/tools/find postgres)
    # Cargo runs each package's tests in that package's folder, so a relative path would not do.
    export PG_BINDIR=${postgres%/*}
    say "Using $("$postgres" --version) from $PG_BINDIR"
}

can_isolate() { is_root && unshare --net --pid --fork --mount-proc true 2>/dev/null; }

# Runs a command in network, PID and mount namespaces of its own: no packet leaves them, and
# every process ends with the command. Nothing can be downloaded there, so build first.
run_isolated() (
    # The test kit's janitors end too, maybe before they have deleted the servers' folders.
    TESTKIT_DIR=$(mktemp -d /tmp/mendpool-isolated-XXXXXX)
    export TESTKIT_DIR
    trap 'rm -rf "$TESTKIT_DIR"' EXIT
    trap 'exit 130' INT TERM
    chmod 755 "$TESTKIT_DIR"
    # The shell stays on as process 1, to collect orphans. `ip netns` and `mount` write under /run.
    # shellcheck disable=SC2016
    unshare --net --pid --ipc --fork --kill-child --mount-proc bash -c '
        mount --no-mtab -t tmpfs run /run && ip link set lo up || exit
        trap "exit 130" INT TERM
        "$@" &
        wait $!' isolated "$@"
)
