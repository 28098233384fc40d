//! Offers one load to all pools at once, on a new server.

use std::time::Duration;

use anyhow::Result;
use futures_util::future::try_join_all;
use testkit::{CREATE_TABLE, Cluster, Writers, numbers_where};
use tokio::time::{Instant, sleep, sleep_until};
use tokio_postgres::Client;

use crate::app::{ADD_COLUMN, App, WORK};
use crate::figures::Figures;
use crate::style::Style;

pub struct Played {
    pub figures: Vec<Figures>,
    /// How far the arrivals fell behind their times. If that is far, the machine was the limit.
    pub latest_arrival: Duration,
}

pub async fn play(pools: &[Style], load: f64, arrivals: &[Duration]) -> Result<Played> {
    // The backend of a closed connection keeps its slot until its statement ends.
    let builder = Cluster::builder().setting("max_connections", 500);
    let server = builder.start().await;
    server.sql(&format!("{CREATE_TABLE}; {ADD_COLUMN}")).await;
    let url = server.url();
    let apps = try_join_all(pools.iter().map(|&style| App::warm(style, &url))).await?;
    server.sql("TRUNCATE numbers").await;

    let (mut callers, mut latest_arrival) = (Writers::default(), Duration::ZERO);
    let began = Instant::now();
    for &arrival in arrivals {
        sleep_until(began + arrival).await;
        latest_arrival = latest_arrival.max((began + arrival).elapsed());
        apps.iter().for_each(|app| app.start_call(&mut callers));
    }
    callers.stop().await;

    let client = server.client().await;
    until_no_more_rows_come(&client).await?;
    let mut figures = Vec::new();
    for app in &apps {
        let stored = numbers_where(&client, &format!("app = '{}'", app.style)).await;
        figures.push(Figures::new(app, load, &stored, began));
    }
    Ok(Played {
        figures,
        latest_arrival,
    })
}

/// Abandoned statements can queue up on a connection, and commit long after their callers left.
async fn until_no_more_rows_come(client: &Client) -> Result<()> {
    let mut before = None;
    loop {
        let row = client
            .query_one("SELECT count(*) FROM numbers", &[])
            .await?;
        let rows: i64 = row.get(0);
        if before.replace(rows) == Some(rows) {
            return Ok(());
        }
        sleep(10 * WORK).await;
    }
}
