# shellcheck shell=bash
# Sourced by the other scripts: finds the programs that they need, installs those that are
# missing, and keeps what needs root away from the machine's own network and processes.

cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit
PATH=$PATH:${CARGO_HOME:-$HOME/.cargo}/bin:/usr/local/sbin:/usr/sbin:/sbin
# Every pool heeds these, and they are not meant for the throwaway servers.
unset "${!PGSSL@}" "${!PGREQUIRE@}" PGCHANNELBINDING PGGSSENCMODE PGPASSFILE

say() { printf '%s\n' "$*" >&2; }
fail() { say "$*"; exit 1; }
has() { command -v "$1" >/dev/null; }
is_root() { [[ $EUID == 0 ]]; }

has_server() { [[ -x $1/initdb && -x $1/postgres ]]; }

# Prints the folder of PostgreSQL's server programs. The test kit's
# programs.rs looks in the same places.
find_postgres() {
    local dir version on_path
    IFS=: read -ra on_path <<<"$PATH"
    local dirs=("$(pg_config --bindir 2>/dev/null)" "${on_path[@]}" /usr/local/pgsql/bin
        /opt/homebrew/bin /Applications/Postgres.app/Contents/Versions/latest/bin)
    for version in {39..13}; do
        dirs+=("/usr/lib/postgresql/$version/bin" "/usr/pgsql-$version/bin"
            "/usr/libexec/postgresql$version"
            {/opt/homebrew,/usr/local}"/opt/postgresql@$version/bin")
    done
    for dir in "${dirs[@]}"; do
        if has_server "$dir"; then
            echo "$dir"
            return
        fi
    done
    return 1
}

is_installed() {
    case $1 in
        libevent) pkg-config --exists libevent 2>/dev/null ;;
        postgres) [[ -n ${PG_BINDIR:-} ]] || find_postgres >/dev/null ;;
        *) has "$1" ;;
    esac
}

# Prints the packages that provide program $2 under package manager $1.
packages_of() {
    case $1:$2 in
        dnf:postgres) echo postgresql-server postgresql-contrib ;;
        apk:postgres) echo postgresql postgresql-contrib ;;
        brew:postgres) echo postgresql@18 ;;
        *:postgres) echo postgresql ;;
        apt-get:mariadbd) echo mariadb-server-core mariadb-client-core ;;
        dnf:mariadbd) echo mariadb-server ;;
        apk:mariadbd) echo mariadb mariadb-client ;;
        *:mariadbd) echo mariadb ;;
        apt-get:patroni) echo patroni python3-etcd python3-psycopg2 ;;
        apt-get:etcd) echo etcd-server ;;
        apt-get:pgpool) echo pgpool2 ;;
        dnf:pgpool) echo postgresql-pgpool-II ;;
        pacman:pgpool | brew:pgpool) echo pgpool-ii ;;
        apt-get:libevent | apk:libevent) echo libevent-dev ;;
        dnf:libevent) echo libevent-devel ;;
        apt-get:pkg-config) echo pkg-config ;;
        *:pkg-config) echo pkgconf ;;
        apt-get:cc) echo gcc libc6-dev ;;
        apk:cc) echo gcc musl-dev ;;
        *:cc) echo gcc ;;
        apt-get:pgrep) echo procps ;;
        *:pgrep) echo procps-ng ;;
        dnf:ip) echo iproute ;;
        *:ip) echo iproute2 ;;
        *:nft) echo nftables ;;
        *:nsenter) echo util-linux ;;
        *:promtool) echo prometheus ;;
        *) echo "$2" ;;
    esac
}

package_manager() {
    local manager
    for manager in apt-get dnf apk pacman brew; do
        if has "$manager"; then
            echo "$manager"
            return
        fi
    done
    return 1
}

as_root() {
    if is_root; then
        "$@"
    elif has sudo; then
        sudo "$@"
    else
        fail "That needs root, and there is no sudo. Install them as root, then run this again."
    fi
}

install_programs() {
    local manager program names packages=()
    manager=$(package_manager) ||
        fail "Not found: $*. Install that by hand: no known package manager is here."
    for program; do
        read -ra names <<<"$(packages_of "$manager" "$program")"
        packages+=("${names[@]}")
    done
    say "Not found: $*. Installing with $manager: ${packages[*]}"
    case $manager in
        apt-get)
            as_root apt-get update || say "Going on with the package lists at hand."
            as_root scripts/apt-install "${packages[@]}"
            ;;
        dnf) as_root dnf install --assumeyes "${packages[@]}" ;;
        apk) as_root apk add "${packages[@]}" ;;
        pacman) as_root pacman --sync --needed --noconfirm "${packages[@]}" ;;
        brew) brew install "${packages[@]}" ;;
    esac
}

# Makes sure of Cargo, a C compiler, PostgreSQL and the given programs.
require() {
    local program missing=()
    has cargo || fail "Cargo was not found. Install Rust (https://rustup.rs), then run this again."
    if [[ -n ${PG_BINDIR:-} ]] && ! has_server "$PG_BINDIR"; then
        fail "PG_BINDIR is $PG_BINDIR, which lacks initdb or postgres."
    fi
    for program in cc postgres "$@"; do
        is_installed "$program" || missing+=("$program")
    done
    if ((${#missing[@]})); then
        install_programs "${missing[@]}" >&2
        for program in "${missing[@]}"; do
            is_installed "$program" || fail "$program is still missing. Install it by hand."
        done
    fi
    PG_BINDIR=${PG_BINDIR:-$(find_postgres)}
    export PG_BINDIR
    say "Using $("$PG_BINDIR/postgres" --version) from $PG_BINDIR"
}

# PgBouncer treats prepared statements differently before and after 1.21, and a system packages one
# version. So these two are built from Debian's copies of their sources, as pgbouncer-1.18 and -1.24.
require_pgbouncers() {
    build_pgbouncer 1.18.0 9349c9e59f6f88156354f4f6af27cdb014a235b00ae184cbaa37688bd0df544c
    build_pgbouncer 1.24.1 da72a3aba13072876d055a3e58dd4aba4a5de4ed6148e73033185245598fd3e0
}

build_pgbouncer() (
    version=$1 checksum=$2 name=pgbouncer-${1%.*}
    ! has "$name" || exit 0
    require curl make pkg-config libevent
    say "Not found: $name. Building it into /usr/local/sbin."
    dir=$(mktemp -d)
    trap 'rm -rf "$dir"' EXIT
    cd "$dir" || exit
    curl --fail --silent --show-error --location --retry 3 --output source.tar.gz \
        "https://deb.debian.org/debian/pool/main/p/pgbouncer/pgbouncer_$version.orig.tar.gz"
    sha256sum --check --quiet <<<"$checksum  source.tar.gz"
    tar --extract --strip-components 1 --file source.tar.gz
    { ./configure --without-cares --without-openssl && make -j2 pgbouncer; } >log 2>&1 ||
        fail "$(tail -n 20 log)"
    as_root mkdir -p /usr/local/sbin
    as_root install pgbouncer "/usr/local/sbin/$name"
)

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
    # The shell stays on as process 1, to collect orphans. `ip netns` keeps its names in /run/netns.
    # shellcheck disable=SC2016
    unshare --net --pid --ipc --fork --kill-child --mount-proc bash -c '
        ip link set lo up && mkdir -p /run/netns && mount -t tmpfs netns /run/netns || exit
        trap "exit 130" INT TERM
        "$@" &
        wait $!' isolated "$@"
)
