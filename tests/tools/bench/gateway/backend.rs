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
pub const CHAT_PATH: &str = "/v1/chat/completions";
pub const SLOW_CHAT_PATH: &str = "/slow/v1/chat/completions";

/// As vLLM writes it when it is asked for the usage in each chunk.
fn chunk(number: u64) -> Bytes {
    let choice = r#"{"index":0,"delta":{"content":" token"},"logprobs":null,"finish_reason":null}"#;
    let usage = format!(r#"{{"prompt_tokens":0,"total_tokens":{number},"completion_tokens":{number}}}"#);
    let envelope = r#""id":"chatcmpl-0123456789abcdef0123456789abcdef","object":"chat.completion.chunk","created":1767225600,"model":"bench""#;
    format!("data: {{{envelope},\"choices\":[{choice}],\"usage\":{usage}}}\n\n").into()
}

/// Starts a server that sends back each request's body, or at the paths above tokens without end.
pub fn start() -> Result<SocketAddr> {
    let socket = TcpSocket::new_v4()?;
    socket.set_nodelay(true)?;
    socket.bind(([127, 0, 0, 1], 0).into())?;
    let listener = socket.listen(4096)?;
    let address = listener.local_addr()?;
    let answer = async |request: Request<Incoming>| {
        let (event, period): (fn(u64) -> Bytes, _) = match request.uri().path() {
            STREAM_PATH => (|_| Bytes::from("data: token\n\n"), Duration::from_secs(1)),
            SLOW_CHAT_PATH => (chunk, Duration::from_secs(1)),
            CHAT_PATH => (chunk, Duration::from_millis(25)),
            _ => {
                return anyhow::Ok(Response::new(Either::Left(Full::new(
                    request.collect().await?.to_bytes(),
                ))));
            }
        };
        let tokens = stream::unfold(1, move |number| async move {
            if number > 1 {
                sleep(period).await;
            }
            Some((Ok::<_, Infallible>(Frame::data(event(number))), number + 1))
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
