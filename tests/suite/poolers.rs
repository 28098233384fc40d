//! Behind a pooler in transaction mode, where all clients share a few backends.

mod everywhere;
mod faults;
mod session_state;
mod statements;

use futures_util::future::join_all;
use mendpool::{Error, ErrorKind};
use testkit::{PgBouncer, Proxy};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::process::Process;
use crate::support::{INSERT, cluster, config, count_numbers, pool, warm};

/// Every process names its statements alike, so a mix-up gives the other one's answer.
async fn ask_for_own_name(url: &str, name: &str) {
    let pool = pool(url, config("own_answers").max_size(3));
    let plain = format!("SELECT '{name}' || $1");
    let with_enum = format!("SELECT '{name}' || $1, 'calm'::mood");
    let worker = async |sql: &str| {
        for round in (0..60).map(|round| round.to_string()) {
            let single = pool.query_one(sql, &[&round]).await.unwrap();
            let in_transaction = pool.transaction(async |tx| {
                let statement = tx.prepare_cached(sql).await?;
                Ok::<_, Error>(tx.client().query_one(&statement, &[&round]).await?)
            });
            for row in [single, in_transaction.await.unwrap()] {
                assert_eq!(row.get::<_, &str>(0), format!("{name}{round}"));
            }
        }
    };
    join_all([&plain, &plain, &with_enum].map(|sql| worker(sql))).await;
}

#[tokio::test]
async fn two_processes_each_get_their_own_answers() {
    if let Some(argument) = Process::argument() {
        let (name, url) = argument.split_once(' ').unwrap();
        return ask_for_own_name(url, name).await;
    }
    let cluster = cluster().await;
    cluster.sql("CREATE TYPE mood AS ENUM ('calm')").await;
    let bouncer = PgBouncer::start(&cluster, "default_pool_size = 2").await;
    let processes = ["left", "right"].map(|name| {
        let test = "poolers::two_processes_each_get_their_own_answers";
        Process::start(test, &format!("{name} {}", bouncer.url()))
    });
    join_all(processes.map(Process::assert_passes)).await;
}

#[tokio::test]
async fn a_second_custom_type_costs_no_connection() {
    let cluster = cluster().await;
    let types = "CREATE TYPE mood AS ENUM ('calm'); CREATE TYPE size AS ENUM ('big')";
    cluster.sql(types).await;
    let bouncer = PgBouncer::start(&cluster, "default_pool_size = 2").await;
    let pool = pool(&bouncer.url(), config("second_type"));
    let on_all = async |sql: &str| {
        warm(&pool, 8).await;
        for outcome in join_all((0..8).map(|_| pool.query(sql, &[]))).await {
            outcome.unwrap();
        }
    };
    on_all("SELECT 'calm'::mood").await;
    let both = "SELECT 'calm'::mood, 'big'::size";
    pool.query(both, &[]).await.unwrap();
    for _ in 0..5 {
        on_all(both).await;
    }
    assert_eq!(pool.status().closed, 0);
}

#[tokio::test]
async fn a_borrower_looks_a_type_up_again_after_ddl() {
    let cluster = cluster().await;
    cluster.sql("CREATE TYPE mood AS ENUM ('calm')").await;
    let bouncer = PgBouncer::start(&cluster, "").await;
    let pool = pool(&bouncer.url(), config("pooler_ddl").max_size(1));
    let with_enum = "SELECT 'calm'::mood";
    pool.query(with_enum, &[]).await.unwrap();
    pool.execute("CREATE TABLE other ()", &[]).await.unwrap();
    let mut client = pool.get().await.unwrap();
    let transaction = client.transaction().await.unwrap();
    transaction.query(with_enum, &[]).await.unwrap();
}

#[tokio::test]
async fn a_connection_that_is_lost_before_the_statement_leaves_no_doubt() {
    let cluster = cluster().await;
    cluster.sql("CREATE TYPE mood AS ENUM ('calm')").await;
    let bouncer = PgBouncer::start(&cluster, "").await;
    let proxy = Proxy::start(bouncer.addr()).await;
    let pool = pool(&proxy.url(), config("pooler_early_loss").max_size(1));
    // The look-up of a type runs statements that commit by themselves.
    proxy.drop_reply_to(b"enumlabel");
    let with_enum = "INSERT INTO numbers VALUES ($1) RETURNING 'calm'::mood";
    pool.execute(with_enum, &[&1_i64]).await.unwrap();
    assert_eq!(
        (count_numbers(&cluster).await, pool.status().retries),
        (1, 1)
    );
}

/// Relays, until the server acknowledges an INSERT. Then it does what an old PgBouncer does on
/// losing its server: it sends an ERROR that is not marked FATAL, and hangs up.
async fn lose_the_server(
    mut client: TcpStream,
    mut server: TcpStream,
    code: &str,
) -> std::io::Result<()> {
    let crashed = format!("E\0\0\0\x29SERROR\0C{code}\0Mserver conn crashed?\0\0");
    let (mut request, mut reply) = ([0; 8192], [0; 8192]);
    loop {
        tokio::select! {
            read = client.read(&mut request) => match read? {
                0 => return Ok(()),
                read => server.write_all(&request[..read]).await?,
            },
            read = server.read(&mut reply) => match &reply[..read?] {
                [] => return Ok(()),
                reply if reply.windows(8).any(|tag| tag == b"INSERT 0") => {
                    return client.write_all(crashed.as_bytes()).await;
                }
                reply => client.write_all(reply).await?,
            },
        }
    }
}

#[tokio::test]
async fn a_poolers_own_error_does_not_prove_that_a_write_failed() {
    let cluster = cluster().await;
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (front, back) = (listener.local_addr().unwrap(), cluster.addr());
    let url = cluster.url().replace(&back.to_string(), &front.to_string());
    tokio::spawn(async move {
        // Other poolers have other codes.
        for code in ["08P01", "08P01"]
            .into_iter()
            .chain(std::iter::repeat("58000"))
        {
            let (client, _) = listener.accept().await.unwrap();
            let server = TcpStream::connect(back).await.unwrap();
            tokio::spawn(lose_the_server(client, server, code));
        }
    });
    let limit = std::time::Duration::from_secs(5);
    let pool = pool(&url, config("poolers_error").acquire_timeout(limit));
    let own = pool.execute(INSERT, &[&1_i64]).await.unwrap_err();
    assert_eq!(count_numbers(&cluster).await, 1);
    let run = pool.run("insert", async |client| {
        client.execute(INSERT, &[&2_i64]).await
    });
    for error in [own, run.await.unwrap_err()] {
        assert_eq!(error.kind(), ErrorKind::OutcomeUnknown, "{error}");
    }
    pool.execute(INSERT, &[&3_i64]).await.unwrap_err();
    assert_eq!(count_numbers(&cluster).await, 3);
}
