//! The least that a proxy on hyper can do: no routing, no header work, no timer and no retry. It shows how much of
//! the gateway's cost is its library's.

use std::{net::SocketAddr, sync::Arc};

use anyhow::Result;
use hyper::{client::conn::http1 as client, server::conn::http1 as server, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::{
    net::{TcpListener, TcpStream},
    sync::Mutex,
};

pub async fn serve(address: SocketAddr, backend: SocketAddr) -> Result<()> {
    let listener = TcpListener::bind(address).await?;
    loop {
        let ((near, _), far) = (listener.accept().await?, TcpStream::connect(backend).await?);
        near.set_nodelay(true).and(far.set_nodelay(true))?;
        let (sender, connection) = client::handshake(TokioIo::new(far)).await?;
        let sender = Arc::new(Mutex::new(sender));
        let forward = service_fn(move |request| {
            let sender = sender.clone();
            async move {
                let mut sender = sender.lock().await;
                sender.ready().await?;
                sender.send_request(request).await
            }
        });
        tokio::spawn(connection);
        tokio::spawn(server::Builder::new().serve_connection(TokioIo::new(near), forward));
    }
}
