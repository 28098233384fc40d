//! Just enough of PostgreSQL's startup to read it and fail it.

use std::io;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::frames::error;

const SSL_REQUEST: [u8; 4] = 80_877_103_u32.to_be_bytes();
const GSS_REQUEST: [u8; 4] = 80_877_104_u32.to_be_bytes();
const LONGEST_MESSAGE: u32 = 10_000;

pub(super) async fn read_message(client: &mut TcpStream) -> io::Result<Vec<u8>> {
    let length = client.read_u32().await?;
    if !(8..=LONGEST_MESSAGE).contains(&length) {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut body = vec![0; length as usize - 4];
    client.read_exact(&mut body).await?;
    Ok(body)
}

/// Declines encryption, and returns the body of the startup message.
pub(crate) async fn read_startup(client: &mut TcpStream) -> io::Result<Vec<u8>> {
    loop {
        let body = read_message(client).await?;
        if body != SSL_REQUEST && body != GSS_REQUEST {
            return Ok(body);
        }
        client.write_all(b"N").await?;
    }
}

pub(super) async fn reject(client: &mut TcpStream, code: &str, message: &str) -> io::Result<()> {
    read_startup(client).await?;
    client.write_all(&error("FATAL", code, message)).await
}
