//! The table and the generated code of `examples/existing_code`.

use anyhow::{Result, ensure};
use generated_queries::client::GenericClient;
use generated_queries::queries::notes::list;
use testkit::Cluster;

const TABLE: &str = include_str!("../../../../examples/existing_code/migrations/V1__notes.sql");
const POLICY: &str = include_str!("../../../../examples/existing_code/migrations/V2__tenants.sql");

/// Gives each tenant one note. Returns `url` for a role that row-level security binds.
pub async fn set_up(cluster: &Cluster, tenants: usize, url: &str) -> String {
    if cluster.value("SELECT to_regclass('notes') IS NULL").await {
        let rest = format!(
            "INSERT INTO notes (tenant, body) SELECT n, n FROM generate_series(0, {tenants} - 1) n;
            ANALYZE notes;
            CREATE ROLE app LOGIN;
            GRANT SELECT ON notes TO app"
        );
        cluster.sql(&[TABLE, POLICY, &rest].concat()).await;
    }
    url.replace("postgres@", "app@")
}

/// Fails unless the client sees the tenant's note, and no other.
pub async fn read(client: &impl GenericClient, tenant: i64) -> Result<()> {
    // In a transaction, the generated code uses the statement cache only if asked to prepare.
    let query = list().prepare(client).await?;
    let notes = query.bind(client).all().await?;
    ensure!(matches!(&notes[..], [own] if own.body.parse() == Ok(tenant)));
    Ok(())
}
