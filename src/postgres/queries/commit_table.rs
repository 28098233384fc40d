//! The commit table, format 1, and all the SQL that touches it.

use parking_lot::Mutex;
use postgres_protocol::escape::escape_literal;

use super::quote;
use crate::error::Error;

/// The rows that one registration deletes at most.
const PRUNED_AT_ONCE: usize = 1000;
/// While an old snapshot is held, as by a backup, each mark has to read past all the earlier
/// versions of its row. So a connection takes a new row after this many.
const MARKS_PER_ROW: i64 = 250;
const CLUSTER: &str = "(SELECT system_identifier FROM pg_catalog.pg_control_system())";
/// Plain SQL cannot raise an error, so the mark casts this to a number, and the server quotes it.
pub(crate) const FENCED: &str = "mendpool: this writer is fenced or gone";

pub(crate) struct CommitTable {
    /// These two are quoted.
    schema: Option<String>,
    table: String,
    /// Writers of this pool about which nobody will ask again, so that their rows can go early.
    retired: Mutex<Vec<String>>,
}

impl Default for CommitTable {
    fn default() -> Self {
        Self {
            schema: None,
            table: "mendpool_commits".to_owned(),
            retired: Mutex::default(),
        }
    }
}

impl CommitTable {
    pub fn named(schema: &str, table: &str) -> Result<Self, Error> {
        Ok(Self {
            schema: Some(quote("commit_table", schema)?),
            table: quote("commit_table", table)?,
            ..Self::default()
        })
    }

    pub fn name(&self) -> String {
        match &self.schema {
            Some(schema) => self.name_in(schema),
            None => self.table.clone(),
        }
    }

    pub fn name_in(&self, quoted_schema: &str) -> String {
        format!("{quoted_schema}.{}", self.table)
    }

    /// The spare room lets a mark update its row in place, with no new index entry.
    pub fn create_sql(&self) -> String {
        format!(
            "CREATE TABLE IF NOT EXISTS {} (
    writer uuid PRIMARY KEY,
    attempt bigint NOT NULL,
    fenced boolean NOT NULL,
    used_at timestamptz NOT NULL
) WITH (fillfactor = 50);",
            self.name()
        )
    }

    /// Prunes, and adds a writer. It needs each grant that marking and fencing will.
    ///
    /// A borrower may have changed the session, so in mid-loan the `spent` writer's table and role hold.
    ///
    /// Returns the table's quoted schema, the connection's user and role, and the cluster.
    pub fn register_sql(
        &self,
        writer: &str,
        retired: &[String],
        is_renewal: bool,
        spent: Option<&Writer>,
        manner: &Manner<'_>,
    ) -> String {
        let name = spent.map_or_else(|| self.name(), |spent| spent.table.clone());
        let (mut preamble, cluster, retired) =
            (manner.preamble(), manner.cluster(), retired.join(","));
        if let Some(spent) = spent {
            preamble += &set_local("role", &spent.role);
        }
        // Looking for old rows reads the whole table, so it is done once for each connection.
        let is_old = match is_renewal {
            true => "",
            false => "used_at < pg_catalog.now() - interval '1 day' OR",
        };
        format!(
            "{preamble} DELETE FROM {name} WHERE writer = ANY (ARRAY(SELECT writer FROM {name} \
             WHERE {is_old} writer = ANY ({retired}) \
             LIMIT {PRUNED_AT_ONCE} FOR UPDATE SKIP LOCKED)); \
             INSERT INTO {name} AS own (writer, attempt, fenced, used_at) \
             VALUES ({writer}, 0, false, pg_catalog.now()) \
             RETURNING (SELECT relnamespace::pg_catalog.regnamespace \
             FROM pg_catalog.pg_class WHERE oid = own.tableoid), \
             session_user, pg_catalog.current_setting('role'), {cluster}",
            writer = escape_literal(writer),
            retired = escape_literal(&format!("{{{retired}}}")),
        )
    }

    pub fn retire(&self, writer: String) {
        let mut retired = self.retired.lock();
        // The oldest has most likely been pruned, by a registration whose caller gave up.
        if retired.len() == PRUNED_AT_ONCE {
            retired.remove(0);
        }
        retired.push(writer);
    }

    pub fn retired(&self) -> Vec<String> {
        self.retired.lock().clone()
    }

    pub fn forget(&self, pruned: &[String]) {
        self.retired.lock().retain(|id| !pruned.contains(id));
    }
}

/// How a registration or a fence runs.
pub(crate) struct Manner<'a> {
    /// The scope's, so that it waits for a standby just as the scope's commits do.
    pub synchronous_commit: Option<&'a str>,
    /// Not every server tells it.
    pub asks_cluster: bool,
}

impl Manner<'_> {
    /// At a higher level, reading the table would make unrelated transactions conflict.
    fn preamble(&self) -> String {
        let waiting = (self.synchronous_commit).map(|value| set_local("synchronous_commit", value));
        let waiting = waiting.unwrap_or_default();
        format!("SET TRANSACTION ISOLATION LEVEL READ COMMITTED;{waiting}")
    }

    fn cluster(&self) -> &'static str {
        if self.asks_cluster { CLUSTER } else { "NULL" }
    }
}

/// PgDog refuses a `SET LOCAL` beside other statements. This returns no row.
fn set_local(name: &str, value: &str) -> String {
    let value = escape_literal(value);
    format!(" SELECT WHERE pg_catalog.set_config('{name}', {value}, true) IS NULL;")
}

/// A connection's row.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Writer {
    pub id: String,
    /// With the schema in which the row was made, whatever a scope's `search_path` says.
    pub table: String,
    /// The connection's own session user and role.
    pub user: String,
    pub role: String,
    pub cluster: Option<i64>,
    /// That of the last attempt.
    pub number: i64,
    /// A mark has found the row fenced or gone.
    pub is_lost: bool,
}

impl Writer {
    pub fn is_spent(&self) -> bool {
        self.is_lost || self.number >= MARKS_PER_ROW
    }

    /// Stores the next number, or fails if the row is fenced or gone.
    ///
    /// The work's role may have no grant on the table, so the mark takes the connection's own role,
    /// and its user if the scope `changes_user`. It then goes back, since a deferred trigger runs as
    /// whoever commits. It is an upsert because an `UPDATE` would take predicate locks under SERIALIZABLE.
    pub fn next_mark(&mut self, changes_user: bool) -> Vec<String> {
        self.number += 1;
        let (table, number) = (&self.table, self.number);
        let user = changes_user.then_some(&self.user);
        let set =
            |name: &str, value: &str| format!("pg_catalog.set_config('{name}', {value}, true)");
        let get = |name: &str| format!("pg_catalog.current_setting('{name}')");
        let (mut save, mut leave, mut restore) = (Vec::new(), Vec::new(), Vec::new());
        for (name, own) in [("session_authorization", user), ("role", Some(&self.role))] {
            if let Some(own) = own {
                let saved = format!("mendpool.{name}");
                save.push(set(&saved, &get(name)));
                leave.push(set(name, &escape_literal(own)));
                restore.push(set(name, &get(&saved)));
            }
        }
        let [save, leave, restore] = [save, leave, restore].map(|calls| calls.join(", "));
        let upsert = format!(
            "INSERT INTO {table} (writer, attempt, fenced, used_at) \
         VALUES ({}, {number}, true, pg_catalog.clock_timestamp()) \
         ON CONFLICT (writer) DO UPDATE SET attempt = excluded.attempt, used_at = excluded.used_at \
         RETURNING (CASE WHEN fenced THEN '{FENCED}' ELSE '0' END)::pg_catalog.int4, {restore}",
            escape_literal(&self.id)
        );
        vec![format!("SELECT {save}, {leave}"), upsert]
    }

    /// Waits for a mark that is committing, and stops any later one. Since it writes, it also waits
    /// for a synchronous standby. Returns the writer's number and the cluster.
    pub fn fence_sql(&self, manner: &Manner<'_>) -> String {
        let (table, preamble, cluster) = (&self.table, manner.preamble(), manner.cluster());
        format!(
            "{preamble} UPDATE {table} SET fenced = true, used_at = pg_catalog.clock_timestamp() \
         WHERE writer = {} RETURNING attempt, {cluster}",
            escape_literal(&self.id)
        )
    }
}
