//! Waking a warm standby through its member's agent.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
    time::Duration,
};

use futures::FutureExt;
use hyper::server::conn::http2;
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    service::TowerToHyperService,
};
use rayfleet_link::accept_peers;
use rayfleet_probe::Health;
use rayfleet_proto::{
    Route, ServiceRef, Tier, WakeRequest, WakeResponse,
    wake_api_server::{WakeApi, WakeApiServer},
};
use rayfleet_startup::join::Role;
use tokio::net::TcpListener;
use tonic::{Request, Response, Status};

use super::{
    harness::{Gateway, advance_time, outcome, request, route, until},
    mock_copy::{Behaviour::*, MockCopy},
    mock_member::{Authority, trust_in},
};
use crate::{balance::CopyState, wake::NEXT_STANDBY_AFTER};

#[derive(Default)]
struct MockAgent {
    address: String,
    calls: AtomicUsize,
    is_serving: AtomicBool,
    is_failing: AtomicBool,
}

#[tonic::async_trait]
impl WakeApi for MockAgent {
    async fn wake(&self, request: Request<WakeRequest>) -> Result<Response<WakeResponse>, Status> {
        if request.get_ref().service != Some(ServiceRef::new("ml", "chat")) {
            return Err(Status::not_found("no such copy"));
        }
        self.calls.fetch_add(1, Ordering::Relaxed);
        if self.is_failing.load(Ordering::Relaxed) {
            return Err(Status::unavailable("no Kubernetes API"));
        }
        Ok(Response::new(WakeResponse {
            serving: self.is_serving.load(Ordering::Relaxed),
        }))
    }
}

impl MockAgent {
    /// Serves over mTLS, with the certificate of `member`.
    async fn start(authority: &Authority, member: &str) -> Arc<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let agent = Arc::new(Self {
            address: format!("https://{}", listener.local_addr().unwrap()),
            ..Self::default()
        });
        let api = WakeApiServer::from_arc(agent.clone());
        let trust = trust_in(Role::Gateway, &authority.issue(Role::Member, member));
        tokio::spawn(accept_peers(listener, trust, move |session| {
            let service = TowerToHyperService::new(api.clone());
            let builder = http2::Builder::new(TokioExecutor::new());
            builder
                .serve_connection(TokioIo::new(session.stream), service)
                .map(drop)
        }));
        agent
    }

    fn calls(&self) -> usize {
        self.calls.load(Ordering::Relaxed)
    }

    fn set_serving(&self, is_serving: bool) {
        self.is_serving.store(is_serving, Ordering::Relaxed);
    }
}

/// A primary in the member `0`, and warm standbys in `1` and `2`.
struct Fleet {
    gateway: Gateway,
    primary: MockCopy,
    standby: MockCopy,
    agents: [Arc<MockAgent>; 2],
}

impl Fleet {
    async fn start() -> Self {
        Self::start_with_agents_named(["1", "2"]).await
    }

    async fn start_with_agents_named([first, second]: [&str; 2]) -> Self {
        let authority = Authority::new();
        let agents = [
            MockAgent::start(&authority, first).await,
            MockAgent::start(&authority, second).await,
        ];
        let primary = MockCopy::start(Echo).await;
        let standby = MockCopy::start(Echo).await;
        let mut route = Route {
            hold_millis: 600_000,
            ..route(&[&primary, &standby, &standby])
        };
        for (backend, agent) in route.backends[1..].iter_mut().zip(&agents) {
            backend.set_tier(Tier::Asleep);
            backend.wake_address = agent.address.clone();
        }
        let gateway = Gateway::start_empty(&[], None).await;
        let credentials = authority.issue(Role::Gateway, "edge");
        gateway.table.dialer.links.trust.set_credentials(&credentials).unwrap();
        gateway.set_until_probed(route).await;
        Self {
            gateway,
            primary,
            standby,
            agents,
        }
    }

    async fn fail_primary(&self) {
        self.primary.switch_to(DropConnections);
        let primary = self.gateway.upstream(0);
        // As a request would, this has the copy probed at the fast rate.
        let _probes = primary.prober.subscribe();
        until(|| primary.prober.status().failing).await;
    }

    fn is_waking(&self) -> bool {
        self.gateway.service().is_waking.load(Ordering::Relaxed)
    }
}

#[tokio::test]
async fn a_request_wakes_one_standby_and_is_held_until_that_serves() {
    let fleet = Fleet::start().await;
    fleet.fail_primary().await;
    assert!(!fleet.is_waking());
    let held = fleet.gateway.send_until_held(request("POST", &[], "pay")).await;
    until(|| fleet.agents[0].calls() >= 3).await;
    assert_eq!(fleet.standby.count(), 0);

    fleet.agents[0].set_serving(true);
    assert_eq!(outcome(held).await, "200 1");
    assert_eq!(fleet.agents[1].calls(), 0);
}

#[tokio::test]
async fn a_primary_that_is_only_late_with_its_probes_wakes_nothing() {
    let fleet = Fleet::start().await;
    fleet.primary.switch_to(HangProbes);
    until(|| fleet.gateway.upstream(0).health() == Health::Degraded).await;
    assert_eq!(fleet.gateway.outcome_of(request("GET", &[], "")).await, "200 0");
    assert!(!fleet.is_waking());
}

#[tokio::test]
async fn the_next_standby_is_woken_at_once_if_an_agent_fails() {
    let fleet = Fleet::start().await;
    fleet.agents[0].is_failing.store(true, Ordering::Relaxed);
    fleet.agents[1].set_serving(true);
    fleet.fail_primary().await;
    assert_eq!(fleet.gateway.outcome_of(request("GET", &[], "")).await, "200 2");
    assert!(fleet.agents[0].calls() > 0);
}

#[tokio::test]
async fn an_agent_with_another_members_certificate_is_not_called() {
    let fleet = Fleet::start_with_agents_named(["2", "2"]).await;
    for agent in &fleet.agents {
        agent.set_serving(true);
    }
    fleet.fail_primary().await;
    assert_eq!(fleet.gateway.outcome_of(request("GET", &[], "")).await, "200 2");
    assert_eq!(fleet.agents[0].calls(), 0);
}

#[tokio::test]
async fn the_next_standby_is_woken_too_if_the_first_takes_too_long() {
    const MARGIN: Duration = Duration::from_secs(40);
    let fleet = Fleet::start().await;
    fleet.agents[1].set_serving(true);
    fleet.fail_primary().await;
    let _client = fleet
        .gateway
        .send_bytes("GET / HTTP/1.1\r\nhost: chat.ml\r\n\r\n")
        .await;
    // The clock jumps between two calls. A call that it overtook would time out, and that wakes the next standby too.
    let two_more_calls = async || {
        let before = fleet.agents[0].calls();
        until(|| fleet.agents[0].calls() >= before + 2).await;
    };
    two_more_calls().await;
    advance_time(Duration::from_millis(100)).await;
    tokio::time::pause();
    tokio::time::advance(NEXT_STANDBY_AFTER - MARGIN).await;
    tokio::time::resume();
    two_more_calls().await;
    assert_eq!(fleet.agents[1].calls(), 0);
    advance_time(MARGIN).await;
    until(|| fleet.standby.count() == 1).await;
    assert_eq!(fleet.gateway.outcome_of(request("GET", &[], "")).await, "200 2");
}

#[tokio::test]
async fn after_the_primary_recovers_the_standby_must_be_woken_anew() {
    let fleet = Fleet::start().await;
    fleet.agents[0].set_serving(true);
    fleet.fail_primary().await;
    assert_eq!(fleet.gateway.outcome_of(request("GET", &[], "")).await, "200 1");

    fleet.primary.switch_to(Echo);
    until(|| !fleet.is_waking()).await;
    assert_eq!(fleet.gateway.state(1), CopyState::Asleep);

    fleet.agents[0].set_serving(false);
    fleet.fail_primary().await;
    let held = fleet.gateway.send_until_held(request("GET", &[], "")).await;
    fleet.agents[0].set_serving(true);
    assert_eq!(outcome(held).await, "200 1");
}
