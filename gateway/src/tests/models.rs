//! Services that speak OpenAI's API: shared hosts, wildcards, the default service, retries and affinity.

use std::collections::BTreeSet;

use bytes::Bytes;
use http::Request;
use http_body_util::Full;
use rayfleet_proto::{AccessList, Affinity, ClientKey, OpenAi, Route, ServiceRef, StreamRoutesResponse, Tier};
use rayfleet_startup::tls::fingerprint;
use serde_json::{Value, json};

use super::{
    harness::{Gateway, request, route},
    mock_copy::{Behaviour, MockCopy},
};
use crate::memory::Purpose;

fn open_ai(models: &[&str]) -> Option<OpenAi> {
    Some(OpenAi {
        models: models.iter().map(|model| model.to_string()).collect(),
        base_paths: vec!["/v1".into()],
        ..OpenAi::default()
    })
}

/// Its one member has the service's name.
fn service(name: &str, copy: &MockCopy, host: &str, models: &[&str]) -> Route {
    let mut route = route(&[copy]);
    route.backends[0].member = name.into();
    Route {
        service: Some(ServiceRef::new("ml", name)),
        hosts: vec![format!("{name}.ml"), host.into()],
        open_ai: open_ai(models),
        ..route
    }
}

async fn start(flags: &[&str], routes: Vec<Route>) -> Gateway {
    let gateway = Gateway::start_empty(flags, None).await;
    let key = ClientKey {
        id: fingerprint(b"rfk_secret"),
        services: vec![ServiceRef::new("ml", "private")],
        expires: u64::MAX,
        ..ClientKey::default()
    };
    gateway.table.apply(StreamRoutesResponse {
        routes,
        access: Some(AccessList {
            client_keys: vec![key],
            ..AccessList::default()
        }),
        ..Default::default()
    });
    gateway
}

fn call(path: &str, headers: &[(&'static str, &'static str)], body: &Value) -> Request<Full<Bytes>> {
    let mut call = match body {
        Value::Null => request("GET", headers, ""),
        _ => request("POST", headers, body.to_string()),
    };
    *call.uri_mut() = path.parse().unwrap();
    call
}

async fn json_of(gateway: &Gateway, call: Request<Full<Bytes>>) -> Value {
    serde_json::from_slice(gateway.send(call).await.unwrap().unwrap().body()).unwrap()
}

#[tokio::test]
async fn the_model_chooses_among_the_services_of_a_host_that_the_caller_may_use() {
    const OPEN: &[(&str, &str)] = &[("host", "llm.example.com")];
    const KEYED: &[(&str, &str)] = &[("host", "llm.example.com"), ("authorization", "Bearer rfk_secret")];
    let copy = MockCopy::start(Behaviour::Echo).await;
    let public = service("public", &copy, "llm.example.com", &["small", "org/tiny"]);
    let private = Route {
        needs_key: true,
        ..service("private", &copy, "llm.example.com", &["large"])
    };
    let gateway = start(&[], vec![public.clone(), private]).await;
    for (path, headers, body, expected) in [
        ("/v1/completions", OPEN, json!({"model": "small"}), "200 public"),
        (
            "/v1/completions",
            KEYED,
            json!({"model": "small:adapter"}),
            "200 public",
        ),
        ("/v1/completions", KEYED, json!({"model": "large"}), "200 private"),
        ("/v1/completions", OPEN, json!({"model": "large"}), "404 UnknownModel"),
        ("/v1/completions", OPEN, json!({}), "400 ModelRequired"),
        ("/v1/models/org%2Ftiny", OPEN, Value::Null, "200 public"),
    ] {
        assert_eq!(gateway.outcome_of(call(path, headers, &body)).await, expected, "{body}");
    }
    assert!(!copy.received.borrow().concat().contains("secret"));
    for (headers, expected) in [
        (OPEN, &["small", "org/tiny"][..]),
        (KEYED, &["large", "small", "org/tiny"]),
    ] {
        let list = json_of(&gateway, call("/v1/models", headers, &Value::Null)).await;
        let ids: Vec<_> = list["data"]
            .as_array()
            .unwrap()
            .iter()
            .map(|it| it["id"].as_str().unwrap())
            .collect();
        assert_eq!(ids, expected);
    }

    gateway.table.apply(StreamRoutesResponse {
        removed: public.service.into_iter().collect(),
        ..Default::default()
    });
    let refusal = json_of(&gateway, call("/v1/completions", OPEN, &json!({"model": "large"}))).await;
    assert!(
        refusal["error"]["code"] == "KeyRequired" && refusal["error"]["message"].is_string(),
        "{refusal}"
    );
}

#[tokio::test]
async fn an_open_service_gets_its_own_credentials_but_no_client_key() {
    let copy = MockCopy::start(Behaviour::Echo).await;
    let gateway = start(&[], vec![service("public", &copy, "llm.example.com", &[])]).await;
    for credential in ["Bearer rfk_secret", "Bearer rfk_revoked", "Bearer own"] {
        let headers = [("host", "llm.example.com"), ("authorization", credential)];
        assert_eq!(
            gateway.outcome_of(call("/", &headers, &Value::Null)).await,
            "200 public"
        );
    }
    let received = copy.received.borrow().concat();
    assert!(
        received.contains("Bearer own") && !received.contains("rfk_"),
        "{received}"
    );
}

#[tokio::test]
async fn a_host_comes_before_a_wildcard_and_that_before_the_default_service() {
    let copy = MockCopy::start(Behaviour::Echo).await;
    let mut routes = [
        ("exact", "a.b.example.com"),
        ("narrow", "*.b.example.com"),
        ("wide", "*.example.com"),
        ("rest", "r"),
    ]
    .map(|(name, host)| service(name, &copy, host, &[]))
    .to_vec();
    routes.push(Route {
        service: Some(ServiceRef::new("web", "shop")),
        hosts: vec!["shop.web".into()],
        ..route(&[&copy])
    });
    let gateway = start(&["--default-service=ml/rest", "--namespace=ml"], routes).await;
    for (host, expected) in [
        ("a.b.example.com", "200 exact"),
        ("x.y.b.example.com", "200 narrow"),
        ("b.example.com", "200 wide"),
        ("example.com", "200 rest"),
        ("10.0.0.1:8080", "200 rest"),
        ("shop.web", "404 UnknownHost"),
    ] {
        assert_eq!(
            gateway.outcome_of(request("GET", &[("host", host)], "")).await,
            expected,
            "{host}"
        );
    }
}

#[tokio::test]
async fn only_the_calls_that_change_nothing_are_retried_by_default() {
    for (path, body, expected) in [
        ("/v1/chat/completions", json!({"store": false}), "200 1"),
        ("/v1/embeddings", json!({}), "200 1"),
        ("/v1/chat/completions", json!({"store": true}), "502 CopyLost"),
        ("/v1/responses", json!({}), "502 CopyLost"),
        ("/other/completions", json!({}), "502 CopyLost"),
    ] {
        let (broken, good) = tokio::join!(MockCopy::start(Behaviour::Reset), MockCopy::start(Behaviour::Echo));
        let gateway = Gateway::start(Route {
            open_ai: open_ai(&[]),
            ..route(&[&broken, &good])
        })
        .await;
        assert_eq!(
            gateway.outcome_of(call(path, &[], &body)).await,
            expected,
            "{path} {body}"
        );
    }
}

#[tokio::test]
async fn a_session_or_else_a_conversation_stays_on_one_copy_through_any_gateway_replica() {
    let copy = MockCopy::start(Behaviour::Echo).await;
    let mut route = Route {
        open_ai: open_ai(&[]),
        affinity: Some(Affinity {
            header: "X-Session".into(),
            prompt_prefix: true,
        }),
        ..route(&[&copy, &copy, &copy])
    };
    route
        .backends
        .iter_mut()
        .for_each(|backend| backend.set_tier(Tier::Primary));
    let gateways = [Gateway::start(route.clone()).await, Gateway::start(route).await];
    let (mut all, mut of_session) = (BTreeSet::new(), BTreeSet::new());
    for conversation in 0..12 {
        let mut messages = vec![json!({"role": "user", "content": conversation.to_string()})];
        let mut members = BTreeSet::new();
        for gateway in gateways.iter().cycle().take(4) {
            let body = json!({"messages": messages});
            members.insert(gateway.outcome_of(call("/v1/chat/completions", &[], &body)).await);
            of_session.insert(
                gateway
                    .outcome_of(call("/v1/chat/completions", &[("x-session", "s")], &body))
                    .await,
            );
            messages.extend(["assistant", "user"].map(|role| json!({"role": role, "content": "more"})));
        }
        assert_eq!(members.len(), 1);
        all.extend(members);
    }
    assert_eq!((all.len(), of_session.len()), (3, 1));
}

#[tokio::test]
async fn a_service_that_has_had_its_share_of_memory_takes_none_from_the_others_on_its_host() {
    let copy = MockCopy::start(Behaviour::Echo).await;
    let routes = ["a", "b"].map(|name| service(name, &copy, "llm.example.com", &[name]));
    let gateway = start(&[], routes.into()).await;
    let full = gateway.table.find("a.ml").unwrap()[0].clone();
    let mut memory = gateway.proxy.memory.reservation(&full.memory);
    while memory.grow(4096, Purpose::Waiting) {}
    let body = json!({"model": "b", "prompt": "x".repeat(1 << 20)});
    let call = call("/v1/completions", &[("host", "llm.example.com")], &body);
    assert_eq!(gateway.outcome_of(call).await, "200 b");
}
