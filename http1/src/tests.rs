use bytes::Bytes;
use futures::{StreamExt, stream};
use http::{Method, header};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};

use crate::{Connection, Error, Request, RequestWriter};

const GET: &str = "GET / HTTP/1.1\r\n\r\n";

fn writer(method: Method) -> RequestWriter {
    RequestWriter::new(&method, None, 0)
}

fn get() -> Request {
    writer(Method::GET).whole(&Bytes::new())
}

fn streaming(writer: RequestWriter, parts: &[&'static str]) -> Request {
    let frames = stream::iter(parts.to_vec()).map(|part| Ok(Frame::data(Bytes::from(part))));
    writer.streaming(StreamBody::new(frames).boxed_unsync())
}

async fn read_head(server: &mut DuplexStream) {
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        head.push(server.read_u8().await.unwrap());
    }
}

/// What a client makes of `response`, which arrives in parts of `size` and is followed by the connection's end.
async fn outcome(method: Method, response: &str, size: usize) -> String {
    let (client, mut server) = duplex(size);
    let response = response.to_owned();
    tokio::spawn(async move {
        read_head(&mut server).await;
        server.write_all(response.as_bytes()).await
    });
    let mut connection = Connection::new(client);
    let exchange = async {
        let head = connection.send(writer(method).whole(&Bytes::new())).await?;
        let body = (&mut connection).collect().await?;
        let lengths = head.headers().get_all(header::CONTENT_LENGTH);
        let lengths: Vec<_> = lengths.iter().collect();
        let trailers = body.trailers().map_or(String::new(), |fields| format!(" {fields:?}"));
        let reuse = if connection.is_reusable() { "keep" } else { "close" };
        let (status, body) = (head.status().as_u16(), body.to_bytes());
        Ok(format!("{status} {lengths:?} {body:?}{trailers} {reuse}"))
    };
    exchange.await.unwrap_or_else(|error: Error| error.to_string())
}

#[tokio::test]
async fn a_response_is_the_same_however_its_bytes_arrive() {
    let chunked = |body: &str| format!("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n{body}");
    let ok = |fields: &str| format!("HTTP/1.1 200 OK\r\n{fields}\r\n\r\nhello");
    let (incomplete, bad_size) = (
        "the connection ended before the response did",
        "the response has a chunk size that is not valid",
    );
    for (response, expected) in [
        (ok("Content-Length: 5"), r#"200 ["5"] b"hello" keep"#),
        (ok("Content-Length: 5, 5"), r#"200 ["5"] b"hello" keep"#),
        (
            ok("Content-Length: 5\r\nConnection: x, Close"),
            r#"200 ["5"] b"hello" close"#,
        ),
        (ok("Server: old"), r#"200 [] b"hello" close"#),
        (
            ok("Transfer-Encoding: chunked, gzip\r\nContent-Length: 2"),
            "the response has a transfer coding other than chunked",
        ),
        (
            ok("Transfer-Encoding: gzip, chunked"),
            "the response has a transfer coding other than chunked",
        ),
        (ok("Content-Length: 6"), incomplete),
        (
            ok("Content-Length: +5"),
            "the response has a Content-Length that is not a number",
        ),
        (
            ok("Content-Length: 5\r\nContent-Length: 4"),
            "the response has two different lengths",
        ),
        (ok(&["A: b"; 101].join("\r\n")), "the response has over 100 headers"),
        (
            format!("\r\nHTTP/1.1 100 Continue\r\n\r\n{}", ok("Content-Length: 5")),
            r#"200 ["5"] b"hello" keep"#,
        ),
        (
            "HTTP/1.0 200 OK\nContent-Length: 1\n\nx".into(),
            r#"200 ["1"] b"x" close"#,
        ),
        (
            "HTTP/1.1 304 Same\r\nContent-Length: 9\r\n\r\n".into(),
            r#"304 ["9"] b"" keep"#,
        ),
        ("HTTP/1.1 200 OK\r\n".into(), incomplete),
        (
            "SSH-2.0\r\n\r\n".into(),
            "the response has a status line or a header that is not valid",
        ),
        (
            chunked("2\r\nhe\r\n3;a=b\r\nllo\r\n0\r\n\r\n"),
            r#"200 [] b"hello" keep"#,
        ),
        (
            chunked("1\r\nx\r\n0\r\nSum: 7\r\n\r\n"),
            r#"200 [] b"x" {"sum": "7"} keep"#,
        ),
        (chunked("2\r\nhe\r\n"), incomplete),
        (chunked("2\r\nhe\r\n0\r\n"), incomplete),
        (chunked("2\r\nhe\r\n\r\n\r\n"), bad_size),
        (chunked("10000000000000000\r\n"), bad_size),
        (chunked(&format!("1;{}\r\n", "x".repeat(2000))), bad_size),
        (
            chunked("2\r\nhello\r\n0\r\n\r\n"),
            "the response has a chunk that is longer than it says",
        ),
    ] {
        for size in [1, 2, 3, 7, 4096] {
            let found = outcome(Method::GET, &response, size).await;
            assert_eq!(found, expected, "{response:?} in parts of {size}");
        }
    }
}

#[tokio::test]
async fn a_head_request_gets_no_body_and_bytes_beyond_a_response_end_the_connection() {
    let head = "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n";
    assert_eq!(outcome(Method::HEAD, head, 4096).await, r#"200 ["2"] b"" keep"#);
    let smuggling = format!("{head}hi{head}no");
    assert_eq!(outcome(Method::GET, &smuggling, 4096).await, r#"200 ["2"] b"hi" close"#);
}

#[tokio::test]
async fn a_head_without_end_is_refused() {
    let endless = format!("HTTP/1.1 200 OK\r\nA: {}", "b".repeat(500 << 10));
    let found = outcome(Method::GET, &endless, 4096).await;
    assert_eq!(found, "the response has over 400 KiB of headers");
}

/// What the server has got by the time that the client waits for an answer, or the client's error.
async fn written(request: Request) -> String {
    let (client, mut server) = duplex(1 << 20);
    let mut connection = Connection::new(client);
    if let Some(outcome) = futures::FutureExt::now_or_never(connection.send(request)) {
        return outcome.unwrap_err().to_string();
    }
    drop(connection);
    let mut text = String::new();
    server.read_to_string(&mut text).await.unwrap();
    text
}

#[tokio::test]
async fn a_requests_framing_always_matches_its_body() {
    let stating = |length: u64| {
        let mut writer = writer(Method::POST);
        writer.field(&header::CONTENT_LENGTH, &length.into());
        writer.field(&header::TRANSFER_ENCODING, &"gzip".parse().unwrap());
        writer
    };
    let counted = |body: &str| format!("POST / HTTP/1.1\r\ncontent-length: {}\r\n\r\n{body}", body.len());
    assert_eq!(written(get()).await, GET);
    for body in ["", "hello", &"x".repeat(100_000)] {
        assert_eq!(written(stating(9).whole(&body.to_owned().into())).await, counted(body));
    }
    assert_eq!(
        written(streaming(stating(5), &["he", "", "llo"])).await,
        counted("hello")
    );
    assert_eq!(
        written(streaming(writer(Method::GET), &["he", "", "llo"])).await,
        "GET / HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n2\r\nhe\r\n3\r\nllo\r\n0\r\n\r\n"
    );
    for length in [4, 6] {
        let error = written(streaming(stating(length), &["he", "llo"])).await;
        assert!(error.contains("is not that of Content-Length"), "{error}");
    }
}

#[tokio::test]
async fn nothing_is_sent_on_a_connection_that_the_server_has_given_up() {
    for farewell in ["", "HTTP/1.1 408 Request Timeout\r\nContent-Length: 0\r\n\r\n"] {
        let (client, mut server) = duplex(4096);
        server.write_all(farewell.as_bytes()).await.unwrap();
        server.shutdown().await.unwrap();
        assert!(matches!(Connection::new(client).send(get()).await, Err(Error::NotSent)));
        assert_eq!(server.read(&mut [0; 64]).await.unwrap(), 0);
    }
}

#[tokio::test]
async fn an_answer_counts_although_the_server_has_closed_without_reading_the_body() {
    let (client, mut server) = duplex(4096);
    tokio::spawn(async move {
        read_head(&mut server).await;
        let refusal = b"HTTP/1.1 413 Too Large\r\nContent-Length: 0\r\n\r\n";
        server.write_all(refusal).await
    });
    let mut connection = Connection::new(client);
    let request = writer(Method::POST).whole(&vec![0; 1 << 20].into());
    assert_eq!(connection.send(request).await.unwrap().status(), 413);
    assert!(!connection.is_reusable());
}

#[tokio::test]
async fn a_body_is_still_written_while_its_echo_is_read_and_the_connection_serves_again() {
    const SIZE: u64 = 1 << 20;
    let (client, mut server) = duplex(4096);
    tokio::spawn(async move {
        loop {
            read_head(&mut server).await;
            let head = format!("HTTP/1.1 200 OK\r\nContent-Length: {SIZE}\r\n\r\n");
            server.write_all(head.as_bytes()).await.unwrap();
            let (reader, mut writer) = tokio::io::split(&mut server);
            tokio::io::copy(&mut reader.take(SIZE), &mut writer).await.unwrap();
        }
    });
    let mut connection = Connection::new(client);
    let body: Bytes = (0..SIZE).map(|index| (index % 251) as u8).collect();
    for _ in 0..2 {
        connection.send(writer(Method::POST).whole(&body)).await.unwrap();
        assert!((&mut connection).collect().await.unwrap().to_bytes() == body);
    }
}

#[tokio::test]
async fn what_follows_an_upgrade_is_kept() {
    let (client, mut server) = duplex(4096);
    tokio::spawn(async move {
        read_head(&mut server).await;
        server.write_all(b"HTTP/1.1 101 Switching\r\n\r\nfirst").await
    });
    let mut connection = Connection::new(client);
    assert_eq!(connection.send(get()).await.unwrap().status(), 101);
    assert!(!connection.is_reusable());
    assert_eq!(connection.into_upgraded().1, "first");
}
