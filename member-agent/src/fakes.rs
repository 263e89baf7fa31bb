//! A scripted Kubernetes API and a loopback Ray dashboard, for the unit tests.

use std::{convert::Infallible, future::pending, sync::Arc};

use bytes::Bytes;
use http::{Method, Request, Response, StatusCode, header::USER_AGENT};
use http_body_util::{BodyExt, Full};
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use k8s_openapi::api::core::v1::Pod;
use kube::{Client, client::Body};
use parking_lot::Mutex;
use rayfleet_resources::ray::{RayCluster, RayService};
use serde_json::{Value, json};
use tokio::net::TcpListener;

use crate::{
    kubernetes::{Caches, Scope},
    samples,
};

pub struct Call {
    pub method: Method,
    pub uri: String,
    pub body: Value,
}

pub enum Reply {
    Object(Value),
    Error(StatusCode),
    /// As when packets vanish.
    Never,
}

pub fn client(script: impl Fn(Call) -> Reply + Send + Sync + 'static) -> Client {
    let script = Arc::new(script);
    let answer = move |request: Request<Body>| {
        let script = script.clone();
        async move {
            let (head, body) = request.into_parts();
            let body = serde_json::from_slice(&body.collect().await.unwrap().to_bytes()).unwrap_or_default();
            let (status, body) = match script(Call {
                method: head.method,
                uri: head.uri.to_string(),
                body,
            }) {
                Reply::Object(object) => (StatusCode::OK, object),
                Reply::Error(status) => {
                    let reason = status.canonical_reason().unwrap().replace(' ', "");
                    (
                        status,
                        json!({"status": "Failure", "code": status.as_u16(), "reason": reason, "message": reason}),
                    )
                }
                Reply::Never => pending().await,
            };
            Ok::<_, Infallible>(
                Response::builder()
                    .status(status)
                    .body(Body::from(body.to_string().into_bytes()))
                    .unwrap(),
            )
        }
    };
    Client::new(tower::service_fn(answer), "rayfleet")
}

/// The RayService `ml/chat`, with one active RayCluster whose head is ready.
pub struct RunningService {
    pub service: RayService,
    pub cluster: RayCluster,
    pub head: Pod,
}

impl RunningService {
    pub fn new(dashboard: &FakeDashboard) -> Self {
        let owned_by = |kind| {
            let owner = json!({"apiVersion": "ray.io/v1", "kind": kind, "name": "chat", "uid": "uid-of-chat", "controller": true});
            serde_json::from_value(json!([owner])).unwrap()
        };
        let mut service = samples::service(&[]);
        service.status = serde_json::from_value(json!({"activeServiceStatus": {"rayClusterName": "chat"}})).unwrap();
        let mut cluster = samples::cluster(&[]);
        cluster.metadata.owner_references = owned_by("RayService");

        let mut head = json!(*samples::pod("head", "ready"));
        head["metadata"]["namespace"] = "ml".into();
        head["metadata"]["labels"]["ray.io/serve"] = "true".into();
        head["spec"]["containers"][0]["ports"] = json!([{"name": "dashboard", "containerPort": dashboard.port}]);
        head["status"]["podIP"] = "127.0.0.1".into();
        let mut head: Pod = serde_json::from_value(head).unwrap();
        head.metadata.owner_references = owned_by("RayCluster");
        Self { service, cluster, head }
    }

    /// Caches that hold these objects and never change. Writes go to `script`.
    pub async fn caches(&self, script: impl Fn(Call) -> Reply + Send + Sync + 'static) -> Arc<Caches> {
        let objects = [
            ("/rayservices", json!(self.service)),
            ("/rayclusters", json!(self.cluster)),
            ("/pods", json!(self.head)),
        ];
        let client = client(move |call| {
            if call.method != Method::GET {
                return script(call);
            }
            if call.uri.contains("watch=true") {
                return Reply::Never;
            }
            let items: Vec<_> = objects
                .iter()
                .filter(|(path, _)| call.uri.contains(path))
                .map(|(_, it)| it)
                .collect();
            Reply::Object(json!({"metadata": {"resourceVersion": "1"}, "items": items}))
        });
        Caches::start(&client, Scope::default()).await
    }
}

/// Like that of Ray 2.46, it answers 500 to a request without a `User-Agent`.
pub struct FakeDashboard {
    pub port: u16,
    pub state: Arc<Mutex<DashboardState>>,
}

#[derive(Default)]
pub struct DashboardState {
    /// With none, the application is `UNHEALTHY`.
    pub replicas: usize,
    pub requests: usize,
    /// The status of every answer, in place of the state.
    pub refusal: Option<StatusCode>,
}

impl FakeDashboard {
    pub async fn start(replicas: usize) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let port = listener.local_addr().unwrap().port();
        let state = Arc::new(Mutex::new(DashboardState {
            replicas,
            ..DashboardState::default()
        }));
        let shared = state.clone();
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let state = shared.clone();
                let answer = service_fn(move |request| std::future::ready(state.lock().answer(&request)));
                tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), answer));
            }
        });
        Self { port, state }
    }
}

impl DashboardState {
    fn answer<B>(&mut self, request: &Request<B>) -> http::Result<Response<Full<Bytes>>> {
        self.requests += 1;
        if !request.headers().contains_key(USER_AGENT) {
            return Response::builder()
                .status(StatusCode::INTERNAL_SERVER_ERROR)
                .body(Full::default());
        }
        if let Some(status) = self.refusal {
            return Response::builder().status(status).body(Full::default());
        }
        let application = json!({
            "status": if self.replicas > 0 { "RUNNING" } else { "UNHEALTHY" },
            "deployments": {"Model": {"replicas": vec![json!({"state": "RUNNING"}); self.replicas]}},
        });
        Response::builder().body(json!({"applications": {"chat": application}}).to_string().into())
    }
}
