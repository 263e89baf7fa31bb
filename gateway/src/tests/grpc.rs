//! gRPC, with streams in both directions, which Ray's test service has no call for.

use std::{collections::BTreeSet, convert::Infallible};

use bytes::Bytes;
use futures::{StreamExt, channel::mpsc, stream};
use http::{HeaderMap, Request, Response};
use http_body::Frame;
use http_body_util::{BodyExt, BodyStream, StreamBody};
use hyper::{body::Incoming, server::conn::http2, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rayfleet_proto::Route;
use tokio::net::{TcpListener, TcpStream};

use super::{
    harness::{Gateway, route},
    mock_copy::{Behaviour::Echo, MockCopy},
};
use crate::upstream::HTTP2_CONNECTIONS;

const MESSAGE: Bytes = Bytes::from_static(b"\0\0\0\0\x02hi");

type Upload = mpsc::UnboundedSender<Result<Frame<Bytes>, Infallible>>;

/// Its address. It sends back each message as it comes, or else breaks off every call.
async fn start_server(is_broken: bool) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = format!("http://{}", listener.local_addr().unwrap());
    let answer = move |request: Request<Incoming>, peer: u16| async move {
        assert_eq!(request.headers()["te"], "trailers");
        let trailers = HeaderMap::from_iter([("grpc-status".parse().unwrap(), 0.into())]);
        let frames = BodyStream::new(request.into_body()).chain(stream::iter([Ok(Frame::trailers(trailers))]));
        if is_broken {
            Err("broken")
        } else {
            Ok(Response::builder()
                .header("peer", peer)
                .body(StreamBody::new(frames))
                .unwrap())
        }
    };
    tokio::spawn(async move {
        while let Ok((stream, peer)) = listener.accept().await {
            let answer = move |request| answer(request, peer.port());
            tokio::spawn(
                http2::Builder::new(TokioExecutor::new()).serve_connection(TokioIo::new(stream), service_fn(answer)),
            );
        }
    });
    address
}

/// With one message sent, and a way to send more unless that is all.
async fn call(gateway: &Gateway, is_unary: bool) -> (Response<Incoming>, Upload) {
    let stream = TokioIo::new(TcpStream::connect(gateway.address).await.unwrap());
    let (mut sender, connection) = hyper::client::conn::http2::handshake(TokioExecutor::new(), stream)
        .await
        .unwrap();
    tokio::spawn(connection);
    let (upload, frames): (Upload, _) = mpsc::unbounded();
    upload.unbounded_send(Ok(Frame::data(MESSAGE))).unwrap();
    if is_unary {
        upload.close_channel();
    }
    let request = Request::post("http://chat.ml/Chat/Talk").header("content-type", "application/grpc");
    (
        sender
            .send_request(request.body(StreamBody::new(frames)).unwrap())
            .await
            .unwrap(),
        upload,
    )
}

#[tokio::test]
async fn messages_flow_both_ways_as_they_come_and_trailers_follow() {
    let copy = MockCopy::start(Echo).await;
    let mut route = route(&[&copy]);
    let gateway = Gateway::start(route.clone()).await;
    assert_eq!(call(&gateway, true).await.0.headers()["x-rayfleet-error"], "NoGrpcPort");

    route.backends[0].grpc_address = start_server(false).await;
    gateway.set(route);
    let (mut response, upload) = call(&gateway, false).await;
    for _ in 0..3 {
        assert_eq!(response.frame().await.unwrap().unwrap().into_data().unwrap(), MESSAGE);
        upload.unbounded_send(Ok(Frame::data(MESSAGE))).unwrap();
    }
    drop(upload);
    assert_eq!(
        response.collect().await.unwrap().trailers().unwrap()["grpc-status"],
        "0"
    );
}

#[tokio::test]
async fn a_lost_call_is_sent_again_only_if_it_is_whole_and_the_service_allows_it() {
    let copy = MockCopy::start(Echo).await;
    let mut route = route(&[&copy, &copy]);
    (route.backends[0].grpc_address, route.backends[1].grpc_address) =
        (start_server(true).await, start_server(false).await);
    let gateway = Gateway::start(route.clone()).await;
    assert_eq!(call(&gateway, true).await.0.headers()["grpc-status"], "2");

    gateway.set(Route {
        retry_always: true,
        ..route
    });
    assert_eq!(call(&gateway, false).await.0.headers()["x-rayfleet-error"], "CopyLost");
    let response = call(&gateway, true).await.0;
    assert_eq!(response.headers()["x-rayfleet-member"], "1");
    assert_eq!(response.collect().await.unwrap().to_bytes(), MESSAGE);
}

#[tokio::test]
async fn calls_take_turns_among_several_connections() {
    let copy = MockCopy::start(Echo).await;
    let mut route = route(&[&copy]);
    route.backends[0].grpc_address = start_server(false).await;
    let gateway = Gateway::start(route).await;
    let mut peers = Vec::new();
    for _ in 0..2 * HTTP2_CONNECTIONS {
        peers.push(call(&gateway, true).await.0.headers()["peer"].clone());
    }
    let (first_round, second_round) = peers.split_at(HTTP2_CONNECTIONS);
    assert_eq!(first_round, second_round);
    assert_eq!(BTreeSet::from_iter(first_round).len(), HTTP2_CONNECTIONS);
}
