//! The backend that stands in for a copy, since Ray is far slower than any of the proxies.

use std::{convert::Infallible, net::SocketAddr, time::Duration};

use anyhow::Result;
use bytes::Bytes;
use futures::stream;
use http::{Request, Response, header};
use http_body_util::{BodyExt, Either, Full, StreamBody};
use hyper::{
    body::{Frame, Incoming},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use tokio::{net::TcpSocket, time::sleep};

pub const STREAM_PATH: &str = "/tokens";
const TOKEN_PERIOD: Duration = Duration::from_secs(1);

/// Starts a server that sends back each request's body, or at [`STREAM_PATH`] tokens without end.
pub fn start() -> Result<SocketAddr> {
    let socket = TcpSocket::new_v4()?;
    socket.set_nodelay(true)?;
    socket.bind(([127, 0, 0, 1], 0).into())?;
    let listener = socket.listen(4096)?;
    let address = listener.local_addr()?;
    let answer = async |request: Request<Incoming>| {
        if request.uri().path() != STREAM_PATH {
            return anyhow::Ok(Response::new(Either::Left(Full::new(
                request.collect().await?.to_bytes(),
            ))));
        }
        let tokens = stream::unfold(Duration::ZERO, async |pause| {
            sleep(pause).await;
            Some((
                Ok::<_, Infallible>(Frame::data(Bytes::from("data: token\n\n"))),
                TOKEN_PERIOD,
            ))
        });
        Ok(Response::builder()
            .header(header::CONTENT_TYPE, "text/event-stream")
            .body(Either::Right(StreamBody::new(tokens)))?)
    };
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service_fn(answer)));
        }
    });
    Ok(address)
}
