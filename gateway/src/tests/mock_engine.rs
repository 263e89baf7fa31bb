//! A copy that speaks OpenAI's API, and counts: its tokens are " 0", " 1" and so on. It stops where a test tells it to.

use std::{convert::Infallible, io, net::SocketAddr, sync::Arc};

use async_stream::stream;
use bytes::Bytes;
use http::{Request, Response, header::CONTENT_TYPE};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use serde_json::{Value, json};
use socket2::{SockFilter, SockRef};
use tokio::{
    net::{TcpListener, TcpSocket},
    sync::watch,
    task::JoinSet,
};
use tokio_util::task::AbortOnDropHandle;

use crate::message::{Body, BoxError, full_body};

pub const PROMPT_TOKENS: usize = 7;

/// What a stream does at the token that a [`Script`] names.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// Waits until the script changes.
    Pause,
    /// As Serve's proxy does when the replica dies.
    BreakOff,
    /// As `ray.serve.llm` does when its engine fails.
    ErrorEvent(u16),
    /// Ends with `[DONE]`, and no `finish_reason`.
    Done,
}

#[derive(Clone, Copy, Default)]
pub struct Script {
    pub fault: Option<(usize, Fault)>,
    /// Takes a last assistant message for a finished turn.
    pub starts_afresh: bool,
    /// Answers 503.
    pub is_busy: bool,
    /// Begins its answer with `<think>`.
    pub thinks_aloud: bool,
}

pub struct MockEngine {
    pub address: SocketAddr,
    pub script: watch::Sender<Script>,
    /// The body of each request but the gateway's own.
    pub requests: Arc<Mutex<Vec<Value>>>,
    listener: Option<Arc<TcpListener>>,
    serving: AbortOnDropHandle<()>,
}

pub fn story(tokens: usize) -> String {
    (0..tokens).map(|token| format!(" {token}")).collect()
}

impl MockEngine {
    pub async fn start(fault: Option<(usize, Fault)>) -> Self {
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
        let listener = Arc::new(socket.listen(4096).unwrap());
        let script = watch::Sender::new(Script {
            fault,
            ..Script::default()
        });
        let requests = Arc::default();
        Self {
            address: listener.local_addr().unwrap(),
            serving: AbortOnDropHandle::new(tokio::spawn(serve(
                listener.clone(),
                script.clone(),
                Arc::clone(&requests),
            ))),
            script,
            requests,
            listener: Some(listener),
        }
    }

    pub fn set_fault(&self, fault: Option<(usize, Fault)>) {
        self.script.send_modify(|script| script.fault = fault);
    }

    /// Breaks every connection, and refuses new ones.
    pub fn die(&mut self) {
        self.serving.abort();
        self.listener = None;
    }

    /// From now on no new connection gets any answer, while those that are open stay so.
    pub fn become_black_hole(&self) {
        const RETURN: u16 = 6;
        let socket = SockRef::from(&**self.listener.as_ref().unwrap());
        socket.attach_filter(&[SockFilter::new(RETURN, 0, 0, 0)]).unwrap();
    }

    pub fn count(&self) -> usize {
        self.requests.lock().len()
    }
}

async fn serve(listener: Arc<TcpListener>, script: watch::Sender<Script>, requests: Arc<Mutex<Vec<Value>>>) {
    let mut connections = JoinSet::new();
    let id = listener.local_addr().unwrap().to_string();
    while let Ok((stream, _)) = listener.accept().await {
        let (id, script, requests) = (id.clone(), script.clone(), requests.clone());
        let service = service_fn(move |request| respond(request, id.clone(), script.subscribe(), requests.clone()));
        connections.spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
    }
}

async fn respond(
    request: Request<Incoming>,
    id: String,
    mut script: watch::Receiver<Script>,
    requests: Arc<Mutex<Vec<Value>>>,
) -> Result<Response<Body>, Infallible> {
    let body = request.into_body().collect().await.unwrap_or_default().to_bytes();
    let Ok(request) = serde_json::from_slice::<Value>(&body) else {
        return Ok(Response::new(full_body("")));
    };
    let Script {
        starts_afresh, is_busy, ..
    } = *script.borrow();
    let said = request["prompt"]
        .as_str()
        .or(request["messages"][1]["content"].as_str());
    let said = said.unwrap_or_default().split_whitespace().count();
    let turn_markers = if starts_afresh && said > 0 { 5 } else { 0 };
    let first = if starts_afresh { 0 } else { said };
    let count = request["max_tokens"].as_u64().unwrap_or(1) as usize;
    let usage =
        move |done: usize| json!({"prompt_tokens": PROMPT_TOKENS + said + turn_markers, "completion_tokens": done});
    // The gateway's own test of the engine meets no fault.
    if request["temperature"] == 0 {
        script = watch::channel(Script::default()).1;
    } else {
        requests.lock().push(request.clone());
    }
    let response = if is_busy {
        Response::builder().status(503).body(full_body("busy"))
    } else {
        let events = events(request, id, first..first + count, usage, script);
        Response::builder()
            .header(CONTENT_TYPE, "text/event-stream")
            .body(events)
    };
    Ok(response.unwrap())
}

fn events(
    request: Value,
    id: String,
    tokens: std::ops::Range<usize>,
    usage: impl Fn(usize) -> Value + Send + 'static,
    mut script: watch::Receiver<Script>,
) -> Body {
    let event = |data: String| Ok(Frame::data(Bytes::from(format!("data: {data}\n\n"))));
    let is_chat = request["prompt"].is_null();
    let wants_usage = request["stream_options"]["include_usage"] == true;
    let frames = stream! {
        let chunk = |text: &str, finish: Option<&str>| {
            let choice = match is_chat {
                true => json!({"delta": {"content": text}, "finish_reason": finish}),
                false => json!({"text": text, "finish_reason": finish}),
            };
            event(json!({"id": id, "choices": [choice]}).to_string())
        };
        let thinks_aloud = script.borrow().thinks_aloud;
        yield chunk(if thinks_aloud { "<think>" } else { "" }, None);
        for token in tokens.clone() {
            let goes_on = |script: &Script| script.fault != Some((token, Fault::Pause));
            let fault = script.wait_for(goes_on).await.map(|script| script.fault).unwrap_or_default();
            match fault.filter(|(at, _)| *at == token).map(|(_, fault)| fault) {
                None | Some(Fault::Pause) => yield chunk(&format!(" {token}"), None),
                Some(Fault::BreakOff) => {
                    // hyper sends what it has only when the body makes it wait.
                    tokio::task::yield_now().await;
                    yield Err(BoxError::from(io::Error::other("the replica died")));
                    return;
                }
                Some(fault) => {
                    if let Fault::ErrorEvent(code) = fault {
                        yield event(json!({"error": {"message": "the engine's own", "code": code}}).to_string());
                    }
                    yield event("[DONE]".into());
                    return;
                }
            }
        }
        yield chunk("", Some("length"));
        if wants_usage {
            yield event(json!({"id": id, "choices": [], "usage": usage(tokens.len())}).to_string());
        }
        yield event("[DONE]".into());
    };
    StreamBody::new(frames).boxed_unsync()
}
