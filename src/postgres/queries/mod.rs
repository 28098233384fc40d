//! The pool's own SQL. What is made for one request stands beside its use, and what opens and ends
//! a scope's transaction is in `protocol::terms`.

pub(crate) mod commit_table;
mod identifier;

pub(crate) use identifier::{LONGEST_NAME, quote};

// Which server it is.

pub(crate) const PID: &str = "SELECT pg_catalog.pg_backend_pid()";
pub(crate) const STANDBY: &str = "SELECT pg_catalog.pg_is_in_recovery()";
pub(crate) const SYNCHRONOUS: &str = "SHOW synchronous_standby_names";
pub(crate) const INSTANCE: &str = "SELECT (EXTRACT(epoch FROM pg_catalog.pg_postmaster_start_time()) * 1000000)::int8, \
    pg_catalog.concat(pg_catalog.inet_server_addr(), ':', pg_catalog.inet_server_port()), \
    (EXTRACT(epoch FROM pg_catalog.now()) * 1000000)::int8";
pub(crate) const CLUSTER: &str = "SELECT system_identifier FROM pg_catalog.pg_control_system()";
/// The control file's timeline lags until the first checkpoint after a promotion; the WAL's does not.
pub(crate) const WAL_FILE: &str = "SELECT CASE WHEN NOT pg_catalog.pg_is_in_recovery() \
    THEN pg_catalog.pg_walfile_name(pg_catalog.pg_current_wal_lsn()) END";
/// A promotion is written to the control file at once, so a former primary cannot hide its own.
/// A server that only replays an archive follows nobody, and may yet reach the later timeline.
pub(crate) const STANDBYS_TIMELINE: &str = "SELECT greatest(min_recovery_end_timeline, timeline_id) \
    FROM pg_catalog.pg_control_recovery(), pg_catalog.pg_control_checkpoint() \
    WHERE EXISTS (SELECT FROM pg_catalog.pg_stat_wal_receiver)";

// The session's state.

/// These two write SQL that makes the session's settings again, and its user. Custom settings are
/// not listed.
pub(crate) const SETTINGS: &str = "SELECT pg_catalog.string_agg(pg_catalog.format( \
    'SELECT pg_catalog.set_config(%L, %L, false)', name, pg_catalog.current_setting(name)), ';') \
    FROM pg_catalog.pg_settings \
    WHERE source = 'session' AND context = 'user' AND name NOT LIKE 'transaction%'";
pub(crate) const USER: &str = "SELECT pg_catalog.format('SET SESSION AUTHORIZATION %I; SET ROLE %I', \
    session_user, pg_catalog.current_setting('role'))";
pub(crate) const TEMPORARY_TABLES: &str = "SELECT pg_catalog.count(*) FROM pg_catalog.pg_class \
    WHERE relnamespace = pg_catalog.pg_my_temp_schema() AND relkind = 'r'";
/// Whether the server is read-only, and whether this session is.
pub(crate) const ROLE: &str = "SELECT pg_catalog.pg_is_in_recovery() OR reset_val = 'on', setting = 'on' \
    FROM pg_catalog.pg_settings WHERE name = 'default_transaction_read_only'";
/// Whether either of them is read-only. It needs no grant.
pub(crate) const READ_ONLY: &str = "SHOW transaction_read_only";

/// A session that the hook has made read-only would hide its server's role. `DEFAULT` keeps the
/// server's own setting, by which a former primary may be fenced off.
pub(crate) const UNDO_READ_ONLY_HOOK: &str =
    "BEGIN; SET default_transaction_read_only TO DEFAULT; END;";

/// With [`RESET_USER`], this is `DISCARD ALL`, less the prepared statements and the sequences, whose
/// cached numbers it would burn. It follows a `BEGIN`, so that no later error can undo it.
pub(crate) const CLEAN: [&str; 6] = [
    "reset all",
    "reset role",
    "close all",
    "unlisten *",
    "select where pg_catalog.pg_advisory_unlock_all() is null",
    "discard temp",
];
pub(crate) const END_CLEANING: &str = "/*mendpool*/ end";
pub(crate) const RESET_USER: &str = "reset session authorization";
/// A standby refuses a query at `SERIALIZABLE`, which may be the default.
pub(crate) const BEGIN_READ_COMMITTED: &str = "begin isolation level read committed";

/// A row if the transaction has written anything.
pub(crate) const TOOK_XID: &str = "SELECT WHERE pg_catalog.txid_current_if_assigned() IS NOT NULL";
/// Whether the server would answer that.
pub(crate) const XID: &str = "SELECT pg_catalog.txid_current_if_assigned() IS NULL";
/// Sent as the unnamed statement, it has a row only if a pooler has given it a name.
pub(crate) const IS_KEPT: &str = "SELECT FROM pg_catalog.pg_prepared_statements \
    WHERE statement OPERATOR(pg_catalog.=) pg_catalog.current_query()";
/// A row if any role may run [`COMPARE_TYPES`].
pub(crate) const PLPGSQL: &str = "SELECT FROM pg_catalog.pg_language \
    WHERE lanname = 'plpgsql' AND pg_catalog.has_language_privilege('public', oid, 'usage')";
/// Fails unless a statement's parameters still get the same types. Its inputs are local settings,
/// so that a pooler keeps only one text. Inside `DO`, the pooler sees no `PREPARE` to clean up after.
/// The name is still taken if a cancel has cut the last run short.
pub(crate) const COMPARE_TYPES: &str = "DO $$ DECLARE
    declared pg_catalog.regtype[] := pg_catalog.current_setting('mendpool.declared');
    described pg_catalog.regtype[] := pg_catalog.current_setting('mendpool.described');
    fresh pg_catalog.regtype[];
    command pg_catalog.text := pg_catalog.format('PREPARE mendpool (%s) AS %s',
        pg_catalog.array_to_string(declared, ','), pg_catalog.current_setting('mendpool.statement'));
BEGIN
    BEGIN
        EXECUTE command;
    EXCEPTION
        WHEN duplicate_prepared_statement THEN DEALLOCATE mendpool; EXECUTE command;
        WHEN syntax_error OR insufficient_privilege OR invalid_prepared_statement_definition THEN RETURN;
    END;
    SELECT parameter_types INTO fresh FROM pg_catalog.pg_prepared_statements WHERE name = 'mendpool';
    DEALLOCATE mendpool;
    IF pg_catalog.array_replace(fresh, 'varchar', 'text')
        <> pg_catalog.array_replace(described, 'varchar', 'text') THEN
        RAISE datatype_mismatch;
    END IF;
END $$";

// In front of a question.

/// pgpool-II ignores a comment that asks for the primary on a lone `SHOW`, but sends any
/// two statements to the primary.
pub(crate) const FILLER: &str = "SELECT 1 WHERE false;";
/// Lasts to the end of its request. It is sent only to a host that needs it.
pub(crate) const READ_COMMITTED: &str = "SET TRANSACTION ISOLATION LEVEL READ COMMITTED;";

// The watchdog's.

/// After `ALTER ROLE … SET role`, a login may not see even its own user's backends.
pub(crate) const ACTIVITY: &str = "SET LOCAL ROLE NONE; \
    SELECT pid, wait_event IN ('ClientRead', 'ClientWrite'), EXTRACT(epoch FROM state_change), \
    (EXTRACT(epoch FROM backend_start) * 1000000)::int8 FROM pg_catalog.pg_stat_activity";
/// Only pgpool-II answers this.
pub(crate) const PGPOOL: &str = "SHOW pool_version";

/// After `ALTER ROLE … SET role`, a login may not see even its own user's backends.
/// A standby runs nothing at SERIALIZABLE, which may be the default.
pub(crate) const AS_THE_LOGIN: &str = "BEGIN ISOLATION LEVEL READ COMMITTED; \
    SET LOCAL ROLE NONE; SET LOCAL search_path = pg_catalog";

// How far the WAL has come.

/// A standby has no row. The insert LSN is read with the setting, since a commit that is
/// asynchronous can lie past the flushed one.
pub(crate) const POSITION: &str = "SELECT system_identifier, \
    pg_catalog.pg_walfile_name(pg_catalog.pg_current_wal_lsn()), \
    pg_catalog.pg_current_wal_flush_lsn(), pg_catalog.pg_current_wal_insert_lsn(), \
    pg_catalog.current_setting('synchronous_commit') = 'off', \
    pg_catalog.current_setting('wal_block_size')::int8 \
    FROM pg_catalog.pg_control_system() WHERE NOT pg_catalog.pg_is_in_recovery()";
/// A standby's control file may name an earlier timeline than the one that it is on, never a later.
pub(crate) const PROGRESS: &str = "SELECT pg_catalog.concat_ws(' ', system_identifier, standby, \
    CASE WHEN standby THEN pg_catalog.lpad(pg_catalog.to_hex(greatest( \
    (pg_catalog.pg_control_recovery()).min_recovery_end_timeline, \
    (pg_catalog.pg_control_checkpoint()).timeline_id)), 8, '0') \
    ELSE pg_catalog.pg_walfile_name(pg_catalog.pg_current_wal_lsn()) END, \
    CASE WHEN standby THEN pg_catalog.pg_last_wal_replay_lsn() \
    ELSE pg_catalog.pg_current_wal_insert_lsn() END) \
    FROM pg_catalog.pg_control_system(), pg_catalog.pg_is_in_recovery() AS standby";
