//! A scope's terms on a borrowed connection.

mod closures;
mod driver;
mod marks;
mod settling;
mod storm;
mod tenants;
mod terms;

use mendpool::tokio_postgres::{Client, Error};
use mendpool::{Outcome, PgConnection};

use crate::route::Route;

/// Three tenants with 10,000 rows each, which the role `app` sees only as that tenant.
pub const TENANTS: &str = "CREATE ROLE app LOGIN; GRANT ALL ON mendpool_commits TO app; \
    CREATE TABLE items AS SELECT n % 3 + 1 AS tenant, n FROM generate_series(1, 30000) n; \
    GRANT ALL ON items TO app; ALTER TABLE items ENABLE ROW LEVEL SECURITY; \
    CREATE POLICY own ON items USING (tenant::text = current_setting('app.tenant', true))";

async fn exactly_once(route: &Route) -> PgConnection {
    route.pool(1).scope().exactly_once().get().await.unwrap()
}

async fn setting(client: &Client, name: &str) -> String {
    let sql = "SELECT coalesce(current_setting($1, true), '')";
    client.query_one(sql, &[&name]).await.unwrap().get(0)
}

fn code<T>(result: Result<T, Error>) -> String {
    let error = result.err().expect("it should fail");
    error
        .code()
        .map_or(error.to_string(), |it| it.code().into())
}

#[track_caller]
fn assert_rolled_back<T>(result: Result<T, Error>) {
    let error = mendpool::Error::from(result.err().expect("it should fail"));
    let told = (error.code().map(|it| it.code()), error.outcome());
    assert_eq!(told, (Some("40001"), Outcome::NotApplied), "{error}");
}
