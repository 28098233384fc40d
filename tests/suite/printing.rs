//! No way of printing an error shows the server's DETAIL.

use std::error::Error as StdError;

use mendpool::tokio_postgres::error::SqlState;
use mendpool::{Backend, Error, Postgres, tokio_postgres};

use crate::sessions::single;
use crate::support::{cluster, config, pool};

const SECRET: &str = "s3cret";
const TABLE: &str = "CREATE TABLE users (name text CONSTRAINT short CHECK (length(name) < 3))";
const INSERT: &str = "INSERT INTO users VALUES ($1)";

/// All that a reporter such as anyhow can print of it.
fn printed(error: &(dyn StdError + 'static)) -> String {
    let chain = std::iter::successors(Some(error), |&error| error.source());
    chain
        .map(|error| format!("{error} {error:#} {error:?} {error:#?}"))
        .collect()
}

#[tokio::test]
async fn the_detail_is_only_there_for_whoever_asks() {
    let cluster = cluster().await;
    cluster.sql(TABLE).await;
    let pool = pool(&cluster.url(), config("detail"));
    let db = pool.scope();
    let borrowed = pool.get().await.unwrap().execute(INSERT, &[&SECRET]).await;
    for result in [
        pool.execute(INSERT, &[&SECRET]).await,
        borrowed.map_err(Error::from),
        db.transaction(async |tx| tx.execute(INSERT, &[&SECRET]).await)
            .await,
        pool.run("insert", async |client| {
            client.execute(INSERT, &[&SECRET]).await
        })
        .await,
    ] {
        let error = result.unwrap_err();
        assert!(!printed(&error).contains(SECRET), "{}", printed(&error));
        assert!(
            error
                .as_db_error()
                .unwrap()
                .detail()
                .unwrap()
                .contains(SECRET)
        );

        let source: &tokio_postgres::Error = error.source().unwrap().downcast_ref().unwrap();
        assert_eq!(source.code(), Some(&SqlState::CHECK_VIOLATION));
        assert_eq!(source.as_db_error().unwrap().constraint(), Some("short"));
    }
}

#[tokio::test]
async fn nor_does_an_error_of_the_apps_own_bring_it_out() {
    let cluster = cluster().await;
    cluster.sql(TABLE).await;
    let postgres = Postgres::new(&cluster.url()).unwrap().on_connect(|client| {
        Box::pin(async {
            let refusal = client.execute(INSERT, &[&SECRET]).await.unwrap_err();
            Err(std::io::Error::other(refusal).into())
        })
    });
    let failed_dial = postgres.connect().await.unwrap_err();
    assert!(!format!("{failed_dial} {failed_dial:?}").contains(SECRET));

    let config = config("wrapped_detail").acquire_timeout(std::time::Duration::from_secs(5));
    let error = single(postgres, config).get().await.unwrap_err();
    assert!(
        printed(&error).contains("violates check constraint"),
        "{error}"
    );
    assert!(!printed(&error).contains(SECRET), "{}", printed(&error));
    assert!(printed(error.get_ref().unwrap()).contains(SECRET));
}
