use std::io;
use std::net::SocketAddr;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::wait::PATIENCE;

/// Fetches a page, and returns its status and body. While the server cannot be reached the
/// status is 0 and the body is the error, so that a test can wait for it to start or stop.
pub async fn http_get(addr: SocketAddr, path: &str) -> (u16, String) {
    request(addr, "GET", path, "").await
}

/// Like [`http_get`], for a POST.
pub async fn http_post(addr: SocketAddr, path: &str, body: &str) -> (u16, String) {
    request(addr, "POST", path, body).await
}

async fn request(addr: SocketAddr, method: &str, path: &str, body: &str) -> (u16, String) {
    let fetched = timeout(PATIENCE, fetch(addr, method, path, body)).await;
    let fetched = fetched.unwrap_or_else(|_| panic!("{addr} did not answer {method} {path}"));
    fetched.unwrap_or_else(|error| (0, error.to_string()))
}

async fn fetch(
    addr: SocketAddr,
    method: &str,
    path: &str,
    body: &str,
) -> io::Result<(u16, String)> {
    let mut stream = TcpStream::connect(addr).await?;
    // HTTP/1.0 has no chunks: the body ends with the connection.
    let headers = format!("Host: {addr}\r\nContent-Length: {}", body.len());
    let request = format!("{method} {path} HTTP/1.0\r\n{headers}\r\n\r\n{body}");
    stream.write_all(request.as_bytes()).await?;
    let mut response = String::new();
    stream.read_to_string(&mut response).await?;
    response
        .split_once("\r\n\r\n")
        .and_then(|(head, body)| Some((head.split(' ').nth(1)?.parse().ok()?, body.into())))
        .ok_or_else(|| io::Error::other(format!("no HTTP response: {response:?}")))
}
