//! Token streams whose copy fails. `rayfleet_openai` has the tests of what is done with each byte.

use std::{
    collections::BTreeSet,
    sync::{Arc, atomic::Ordering},
};

use bytes::Bytes;
use futures::future::join_all;
use http::Request;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use rayfleet_proto::{Continuation, OpenAi, Route};
use serde_json::{Value, json};
use tokio::net::TcpStream;

use super::{
    harness::{Gateway, route_to, until},
    mock_engine::{Fault, MockEngine, PROMPT_TOKENS, story},
};
use crate::{metrics::StreamMetrics, routing::MAX_PREFILLS};

const TOKENS: usize = 10;

fn resuming(engines: &[&MockEngine]) -> Route {
    let mut route = route_to(engines.iter().map(|engine| engine.address));
    route.backends.iter_mut().for_each(|backend| backend.revision = 1);
    route.open_ai = Some(OpenAi {
        resume_streams: true,
        stream_idle_millis: 60_000,
        base_paths: vec!["/v1".into()],
        ..OpenAi::default()
    });
    route
}

/// Returns once the gateway has tested the engine.
async fn start(route: Route) -> Gateway {
    start_with(&[], route).await
}

async fn start_with(flags: &[&str], route: Route) -> Gateway {
    let gateway = Gateway::start_with(flags, route).await;
    until(|| gateway.service().engines.get(1) != Continuation::Unspecified).await;
    gateway
}

fn chat() -> Value {
    let message = json!({"role": "user", "content": "Count."});
    json!({"messages": [message], "stream": true, "max_tokens": TOKENS, "stream_options": {"include_usage": true}})
}

fn with(mut body: Value, field: &str, value: Value) -> Value {
    body[field] = value;
    body
}

fn metrics(gateway: &Gateway, member: &str) -> Arc<StreamMetrics> {
    gateway.service().metrics.get().unwrap().streams_in(&member.into())
}

struct Client {
    body: Incoming,
    received: String,
    is_broken: bool,
}

impl Client {
    async fn open(gateway: &Gateway, body: &Value) -> Self {
        let path = if body["prompt"].is_null() {
            "/v1/chat/completions"
        } else {
            "/v1/completions"
        };
        let stream = TokioIo::new(TcpStream::connect(gateway.address).await.unwrap());
        let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await.unwrap();
        tokio::spawn(connection);
        let request = Request::post(path)
            .header("host", "chat.ml")
            .body(Full::<Bytes>::from(body.to_string()));
        let response = sender.send_request(request.unwrap()).await.unwrap();
        assert_eq!(response.status(), 200);
        Self {
            body: response.into_body(),
            received: String::new(),
            is_broken: false,
        }
    }

    /// Opens a stream, and reads so many tokens of it.
    async fn at(gateway: &Gateway, body: &Value, tokens: usize) -> Self {
        let mut client = Self::open(gateway, body).await;
        client.read_to(tokens).await;
        client
    }

    async fn read_to(&mut self, tokens: usize) {
        while self.text().len() < story(tokens).len() {
            assert!(self.read().await, "{}", self.received);
        }
    }

    async fn read(&mut self) -> bool {
        match self.body.frame().await {
            Some(Ok(frame)) => self.received += str::from_utf8(frame.data_ref().unwrap()).unwrap(),
            Some(Err(_)) => self.is_broken = true,
            None => return false,
        }
        !self.is_broken
    }

    fn chunks(&self) -> Vec<Value> {
        let data = self.received.lines().filter_map(|line| line.strip_prefix("data: "));
        data.filter_map(|data| serde_json::from_str(data).ok()).collect()
    }

    fn text(&self) -> String {
        let chunks = self.chunks();
        let choices = chunks.iter().map(|chunk| &chunk["choices"][0]);
        choices
            .filter_map(|it| it["delta"]["content"].as_str().or(it["text"].as_str()))
            .collect()
    }

    async fn assert_whole(mut self) {
        while self.read().await {}
        assert!(
            !self.is_broken && self.received.ends_with("data: [DONE]\n\n"),
            "{}",
            self.received
        );
        assert_eq!(self.text(), story(TOKENS));
        let chunks = self.chunks();
        let ids: BTreeSet<_> = chunks.iter().map(|chunk| chunk["id"].as_str()).collect();
        assert_eq!(ids.len(), 1);
        let usage = &chunks.last().unwrap()["usage"];
        assert!(
            usage["prompt_tokens"] == PROMPT_TOKENS && usage["completion_tokens"] == TOKENS,
            "{usage}"
        );
    }

    /// The code and the message of the error event with which the stream must end.
    async fn error(mut self) -> String {
        while self.read().await {}
        assert!(self.is_broken && !self.received.contains("[DONE]"), "{}", self.received);
        let error = &self.chunks().pop().unwrap()["error"];
        format!("{} {}", error["code"], error["message"])
    }
}

#[tokio::test]
async fn a_stream_goes_on_elsewhere_however_and_wherever_it_breaks_off() {
    let completion = with(with(chat(), "prompt", json!("")), "messages", Value::Null);
    for fault in [Fault::BreakOff, Fault::ErrorEvent(500), Fault::Done] {
        for (at, body) in [(0, chat()), (4, chat()), (4, completion.clone())] {
            let (first, second) = tokio::join!(MockEngine::start(Some((at, fault))), MockEngine::start(None));
            let gateway = start(resuming(&[&first, &second])).await;
            Client::open(&gateway, &body).await.assert_whole().await;
            assert_eq!((first.count(), second.count()), (1, 1), "{fault:?} {at}");
            assert_eq!(second.requests.lock()[0]["max_tokens"], TOKENS - at);
            assert_eq!(gateway.proxy.cut_streams.load(Ordering::Relaxed), 0);
            until(|| gateway.memory_used() == 0).await;
        }
    }
}

#[tokio::test]
async fn a_stream_survives_two_deaths_and_each_member_has_its_metrics() {
    let mut first = MockEngine::start(Some((3, Fault::Pause))).await;
    let mut second = MockEngine::start(Some((7, Fault::Pause))).await;
    let third = MockEngine::start(None).await;
    let mut route = resuming(&[&first, &second, &third]);
    route.backends[2].set_tier(rayfleet_proto::Tier::LastResort);
    let gateway = start(route).await;
    let mut client = Client::at(&gateway, &chat(), 3).await;
    first.die();
    client.read_to(7).await;
    second.die();
    client.assert_whole().await;
    let counts = ["0", "1", "2"].map(|member| {
        let metrics = metrics(&gateway, member);
        [&metrics.tokens, &metrics.continued, &metrics.cut].map(|count| count.load(Ordering::Relaxed))
    });
    assert_eq!(counts, [[3, 1, 0], [4, 1, 0], [3, 0, 0]]);
}

#[tokio::test]
async fn a_silent_copy_is_left_as_soon_as_it_is_out_of_use_but_only_for_another() {
    let first = MockEngine::start(Some((3, Fault::Pause))).await;
    let second = MockEngine::start(None).await;
    let patient = |route| Route {
        silence_millis: u32::MAX,
        ..route
    };
    let gateway = start(patient(resuming(&[&first, &second]))).await;
    let alone = start(patient(resuming(&[&first]))).await;
    let (client, waiting) = (
        Client::at(&gateway, &chat(), 3).await,
        Client::at(&alone, &chat(), 3).await,
    );
    first.become_black_hole();
    client.assert_whole().await;
    until(|| alone.upstream(0).prober.status().failing).await;
    first.set_fault(None);
    waiting.assert_whole().await;
    assert_eq!((first.count(), second.count()), (2, 1));
}

#[tokio::test]
async fn a_stream_that_cannot_be_continued_stays_with_a_silent_copy() {
    let (first, second) = tokio::join!(MockEngine::start(Some((3, Fault::Pause))), MockEngine::start(None));
    first.script.send_modify(|script| script.thinks_aloud = true);
    let mut route = resuming(&[&first, &second]);
    route.silence_millis = u32::MAX;
    let gateway = start(route).await;
    let mut client = Client::at(&gateway, &chat(), 3).await;
    first.become_black_hole();
    until(|| gateway.upstream(0).prober.status().failing).await;
    first.set_fault(None);
    while client.read().await {}
    assert_eq!(client.text(), format!("<think>{}", story(TOKENS)));
    assert_eq!(second.count(), 0);
}

#[tokio::test]
async fn a_stream_that_stalls_on_a_healthy_copy_goes_on_after_the_idle_timeout() {
    let (first, second) = tokio::join!(MockEngine::start(Some((3, Fault::Pause))), MockEngine::start(None));
    let mut route = resuming(&[&first, &second]);
    route.open_ai.as_mut().unwrap().stream_idle_millis = 1000;
    let gateway = start(route).await;
    Client::open(&gateway, &chat()).await.assert_whole().await;
    until(|| gateway.upstream(0).in_flight() == 0).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_thousand_streams_survive_one_death_and_are_taken_up_a_few_at_a_time() {
    rlimit::increase_nofile_limit(u64::MAX).unwrap();
    let mut first = MockEngine::start(Some((3, Fault::Pause))).await;
    let second = MockEngine::start(Some((3, Fault::Pause))).await;
    let gateway = start(resuming(&[&first, &second])).await;
    let mut clients = Vec::new();
    for _ in 0..1000 {
        clients.push(Client::at(&gateway, &chat(), 3).await);
    }
    let (on_first, on_second) = (first.count(), second.count());
    assert!(on_first > 500);
    first.die();
    let ends = tokio::spawn(join_all(clients.into_iter().map(Client::assert_whole)));
    until(|| second.count() >= on_second + MAX_PREFILLS).await;
    assert!(second.count() < on_second + on_first / 2);
    second.set_fault(None);
    ends.await.unwrap();
    until(|| gateway.memory_used() == 0).await;
}

#[tokio::test]
async fn a_continuation_waits_for_a_copy_that_has_no_room() {
    let (first, second) = tokio::join!(MockEngine::start(Some((3, Fault::Pause))), MockEngine::start(None));
    let mut first = first;
    let gateway = start(resuming(&[&first, &second])).await;
    let client = Client::at(&gateway, &chat(), 3).await;
    second.script.send_modify(|script| script.is_busy = true);
    first.die();
    let end = tokio::spawn(client.assert_whole());
    until(|| second.count() >= 2).await;
    second.script.send_modify(|script| script.is_busy = false);
    end.await.unwrap();
}

#[tokio::test]
async fn what_cannot_be_continued_is_sent_again_before_it_has_begun_and_later_ends_with_its_reason() {
    let tools = with(chat(), "tools", json!([{"type": "function"}]));
    let first = MockEngine::start(Some((0, Fault::BreakOff))).await;
    let second = MockEngine::start(None).await;
    let gateway = start(resuming(&[&first, &second])).await;
    Client::open(&gateway, &tools).await.assert_whole().await;
    assert_eq!(second.requests.lock()[0], tools);

    first.set_fault(Some((0, Fault::Done)));
    let error = Client::open(&gateway, &with(chat(), "store", json!(true)))
        .await
        .error()
        .await;
    assert!(error.contains("NotResumable") && error.contains("is stored"), "{error}");

    first.set_fault(Some((3, Fault::BreakOff)));
    let error = Client::open(&gateway, &tools).await.error().await;
    assert!(
        error.contains("NotResumable") && error.contains("may call tools"),
        "{error}"
    );

    let mut route = resuming(&[&first, &second]);
    route.open_ai.as_mut().unwrap().resume_streams = false;
    gateway.set(route);
    first.set_fault(Some((3, Fault::Done)));
    let error = Client::open(&gateway, &chat()).await.error().await;
    assert!(
        error.contains("without a finish_reason") && error.contains("resumeStreams"),
        "{error}"
    );
    assert_eq!(first.requests.lock().last(), Some(&chat()));
    assert_eq!(
        (second.count(), metrics(&gateway, "0").cut.load(Ordering::Relaxed)),
        (1, 3)
    );
}

#[tokio::test]
async fn an_answer_goes_on_only_in_its_own_revision() {
    let first = MockEngine::start(Some((3, Fault::Pause))).await;
    let (newer, same) = tokio::join!(MockEngine::start(None), MockEngine::start(None));
    let mut route = resuming(&[&first, &newer, &same]);
    route.backends[1].revision = 2;
    route.backends[2].set_tier(rayfleet_proto::Tier::LastResort);
    let gateway = start(route.clone()).await;
    let client = Client::at(&gateway, &chat(), 3).await;
    first.set_fault(Some((3, Fault::BreakOff)));
    client.assert_whole().await;

    first.set_fault(Some((3, Fault::Pause)));
    let client = Client::at(&gateway, &chat(), 3).await;
    route.backends = vec![route.backends[1].clone()];
    gateway.set(route);
    first.set_fault(Some((3, Fault::BreakOff)));
    let error = client.error().await;
    assert!(error.contains("revision") && newer.count() == 0, "{error}");
}

#[tokio::test]
async fn the_error_names_the_revision_if_its_last_copy_is_lost_while_another_revision_serves() {
    for (newer_dies, expected) in [(false, "the revision that began it"), (true, "no copy of this service")] {
        let (mut first, mut newer) = tokio::join!(MockEngine::start(Some((3, Fault::Pause))), MockEngine::start(None));
        let mut route = resuming(&[&first, &newer]);
        route.backends[1].revision = 2;
        route.hold_millis = 500;
        let gateway = start(route).await;
        let client = Client::at(&gateway, &chat(), 3).await;
        let is_sound = |index: usize| gateway.service().route().backends[index].is_sound();
        until(|| is_sound(1)).await;
        if newer_dies {
            newer.die();
            until(|| !is_sound(1)).await;
        }
        first.die();
        let error = client.error().await;
        assert!(error.contains(expected), "{error}");
    }
}

#[tokio::test]
async fn an_engine_that_starts_afresh_is_reported_and_never_asked_to_continue() {
    let (first, second) = tokio::join!(MockEngine::start(Some((3, Fault::BreakOff))), MockEngine::start(None));
    for engine in [&first, &second] {
        engine.script.send_modify(|script| script.starts_afresh = true);
    }
    let gateway = start(resuming(&[&first, &second])).await;
    let result = gateway.probe_results().remove(0);
    assert_eq!(
        (result.revision, result.continuation()),
        (1, Continuation::StartsAfresh)
    );
    let error = Client::open(&gateway, &chat()).await.error().await;
    assert!(error.contains("its engine") && second.count() == 0, "{error}");
}

#[tokio::test]
async fn a_request_that_breaks_every_copy_costs_two_and_one_that_the_engine_blames_costs_one() {
    for (fault, expected, cost) in [
        (Fault::BreakOff, "ResumeFailed", 2),
        (Fault::ErrorEvent(400), "the engine's own", 1),
    ] {
        let engines = join_all([(); 3].map(|()| MockEngine::start(Some((3, fault))))).await;
        let gateway = start(resuming(&engines.iter().collect::<Vec<_>>())).await;
        let error = Client::open(&gateway, &chat()).await.error().await;
        assert!(error.contains(expected), "{error}");
        assert_eq!(engines.iter().map(MockEngine::count).sum::<usize>(), cost);
    }
}

#[tokio::test]
async fn streams_beyond_the_services_share_of_memory_go_on_but_cannot_be_continued() {
    let (first, second) = tokio::join!(MockEngine::start(Some((3, Fault::Pause))), MockEngine::start(None));
    let gateway = start_with(&["--memory-limit=1"], resuming(&[&first, &second])).await;
    let long = with(chat(), "user", json!("x".repeat(15_000)));
    let mut clients = Vec::new();
    for _ in 0..60 {
        clients.push(Client::at(&gateway, &long, 3).await);
    }
    assert!(gateway.memory_used() < 1 << 20);
    first.set_fault(Some((3, Fault::BreakOff)));
    let error = clients.pop().unwrap().error().await;
    assert!(error.contains("memory"), "{error}");
    // These are within the share. They break together, and the reserve has room for only a few of their continuations.
    join_all(clients.drain(..40).map(Client::assert_whole)).await;
}
