use tokio::net::TcpListener;

use super::*;

/// Opens by the first plan, to a peer that answers its first message with `reply` and hangs up.
async fn open(
    keys: &str,
    reply: &'static [u8],
    adjust: fn(&mut Transport),
) -> Result<Stream, OpenError> {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    tokio::spawn(async move {
        let (mut peer, _) = listener.accept().await?;
        peer.read_u64().await?;
        peer.write_all(reply).await?;
        peer.shutdown().await?;
        peer.read_to_end(&mut Vec::new()).await
    });
    let settings = Settings::parse(&format!("host=127.0.0.1 port={port} {keys}")).unwrap();
    let mut transport = Transport::new(&settings).unwrap();
    adjust(&mut transport);
    let host = &settings.hosts[0];
    let address = &resolve(host).await.unwrap()[0];
    transport
        .open(host, address, transport.plans(address)[0], Arc::default())
        .await
}

#[tokio::test]
async fn a_server_without_tls_serves_prefer_but_not_require() {
    assert!(!open("", b"N", |_| ()).await.unwrap().is_encrypted());
    let required = open("sslmode=require", b"N", |_| ()).await;
    assert!(matches!(required, Err(OpenError::Tls(_))));
}

#[tokio::test]
async fn no_tls_serves_prefer_but_not_require() {
    let no_tls = |transport: &mut Transport| transport.set_connector(NoTls);
    assert!(!open("", b"S", no_tls).await.unwrap().is_encrypted());
    let required = open("sslmode=require", b"S", no_tls).await;
    assert!(matches!(required, Err(OpenError::Tls(_))));
}

#[cfg(feature = "rustls")]
#[tokio::test]
async fn a_custom_connector_never_drops_a_setting() {
    let opened = open("ssl_min_protocol_version=TLSv1.3", b"N", |t| {
        t.set_connector(NoTls)
    })
    .await;
    assert!(matches!(opened, Err(OpenError::Tls(e)) if e.to_string().contains("ssl_min_protocol")));
}

#[cfg(feature = "rustls")]
#[tokio::test]
async fn a_lost_connection_is_transient_and_a_bad_handshake_is_not() {
    for reply in [&b""[..], b"E", b"S", b"S\x16\x03\x03"] {
        let opened = open("sslmode=require", reply, |_| ()).await;
        assert!(matches!(opened, Err(OpenError::Io(_))), "{reply:?}");
    }
    let opened = open("sslmode=require", b"SR\0\0\0\x08\0\0\0\0", |_| ()).await;
    assert!(matches!(opened, Err(OpenError::Tls(_))));
}

#[cfg(feature = "rustls")]
#[test]
fn unusable_certificate_files_are_refused_at_construction() {
    for (keys, cause) in [
        ("sslmode=require sslrootcert=missing.pem", "cannot read"),
        ("sslrootcert=Cargo.toml", "PEM"),
        ("sslmode=verify-ca", "needs `sslrootcert`"),
        ("sslcert=Cargo.toml", "needs `sslkey`"),
    ] {
        let error = built_in::connector(&Settings::parse(keys).unwrap().tls, None).err();
        assert!(error.unwrap().to_string().contains(cause), "{keys}");
    }
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn the_control_reaches_the_socket() {
    use std::time::Duration;

    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = Address::Tcp(listener.local_addr().unwrap());
    let tcp = Settings::parse("host=127.0.0.1").unwrap().tcp;
    let control = Arc::new(SocketControl::default());
    let mut socket = Socket::connect(&address, &tcp, control.clone())
        .await
        .unwrap();
    assert!(socket.raw().keepalive().unwrap() && socket.raw().tcp_nodelay().unwrap());
    assert_eq!(
        socket.raw().tcp_keepalive_time().unwrap(),
        Duration::from_secs(6)
    );
    for bulk in [false, true, false] {
        control.set_bulk(bulk);
        socket.flush().await.unwrap();
        let expected = (!bulk).then_some(Duration::from_secs(15));
        assert_eq!(socket.raw().tcp_user_timeout().unwrap(), expected);
    }
    assert!(!control.heard());
    drop(listener.accept().await.unwrap());
    assert_eq!(socket.read(&mut [0]).await.unwrap(), 0);
    assert!(control.heard());
}
