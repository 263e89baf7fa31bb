//! Reaching copies through their member's ingress, whichever side dials.

use std::net::SocketAddr;

use bytes::Bytes;
use rayfleet_link::{LinkSet, Session};
use rayfleet_probe::Health;
use rayfleet_proto::{AccessList, Route, StreamRoutesResponse};
use rayfleet_startup::{join::Role, tls::Credentials};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};

use super::{
    harness::{Gateway, outcome, read_through, request, route, until},
    mock_copy::{Behaviour::*, MockCopy},
    mock_member::{Authority, MockIngress, trust_in},
};

struct Fleet {
    authority: Authority,
    gateway: Gateway,
    tunnel_address: SocketAddr,
    /// The copy in the member `0`, which is behind an ingress.
    copy: MockCopy,
    standby: MockCopy,
}

impl Fleet {
    async fn start() -> Self {
        let authority = Authority::new();
        let gateway = Gateway::start_empty(&[], None).await;
        let links = &gateway.table.dialer.links;
        links
            .trust
            .set_credentials(&authority.issue(Role::Gateway, "edge"))
            .unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let tunnel_address = listener.local_addr().unwrap();
        links.accept_tunnels(listener);
        Self {
            authority,
            gateway,
            tunnel_address,
            copy: MockCopy::start(Echo).await,
            standby: MockCopy::start(Echo).await,
        }
    }

    fn ingress_of(&self, member: &str) -> MockIngress {
        MockIngress::new(&self.authority.issue(Role::Member, member), self.copy.address)
    }

    fn route_to(&self, address: &str) -> Route {
        let mut route = route(&[&self.copy, &self.standby]);
        route.backends[0].address = address.to_owned();
        route
    }

    /// Returns once the gateway has a tunnel from each replica.
    async fn tunnel_from<const N: usize>(&self) -> [MockIngress; N] {
        let replicas = [(); N].map(|()| self.ingress_of("0"));
        for replica in &replicas {
            replica.dial(self.tunnel_address).await;
        }
        until(|| self.links() == N).await;
        self.gateway.set_until_probed(self.route_to("tunnel://0")).await;
        replicas
    }

    fn links(&self) -> usize {
        self.gateway.table.dialer.links.counts().get("0").copied().unwrap_or(0)
    }

    async fn post(&self) -> String {
        self.gateway.outcome_of(request("POST", &[], "question")).await
    }
}

#[tokio::test]
async fn large_bodies_and_websockets_pass_through_a_dialled_link_and_a_tunnel() {
    for is_tunnel in [false, true] {
        let fleet = Fleet::start().await;
        if is_tunnel {
            fleet.tunnel_from::<1>().await;
        } else {
            let address = fleet.ingress_of("0").listen().await;
            fleet.gateway.set_until_probed(fleet.route_to(&address)).await;
        }
        let body: Bytes = (0..=250).cycle().take(5 << 20).collect();
        let response = fleet
            .gateway
            .send(request("POST", &[], body.clone()))
            .await
            .unwrap()
            .unwrap();
        assert!(*response.body() == body && response.headers()["x-rayfleet-member"] == "0");

        fleet.copy.switch_to(Tunnel);
        let upgrade = "GET / HTTP/1.1\r\nhost: chat.ml\r\nconnection: upgrade\r\nupgrade: websocket\r\n\r\n";
        let mut client = fleet.gateway.send_bytes(upgrade).await;
        assert!(read_through(&mut client, "\r\n\r\n").await.starts_with("HTTP/1.1 101"));
        client.write_all(b"ping\n").await.unwrap();
        assert_eq!(read_through(&mut client, "\n").await, "ping\n");
    }
}

#[tokio::test]
async fn a_request_that_the_ingress_cannot_pass_on_goes_elsewhere_although_it_is_not_retryable() {
    let mut fleet = Fleet::start().await;
    fleet.tunnel_from::<1>().await;
    fleet.copy.listening.abort();
    let _ = (&mut fleet.copy.listening).await;
    assert_eq!(fleet.post().await, "200 1");
}

#[tokio::test]
async fn a_replica_that_drains_finishes_its_requests_and_gets_no_more() {
    let fleet = Fleet::start().await;
    let [old] = fleet.tunnel_from().await;
    fleet.copy.switch_to(Hang);
    let in_flight = fleet.gateway.send(request("POST", &[], ""));
    until(|| fleet.copy.received.borrow().len() == 1).await;
    fleet.ingress_of("0").dial(fleet.tunnel_address).await;
    until(|| fleet.links() == 2).await;
    old.drain.cancel();
    until(|| fleet.links() == 1).await;
    assert_eq!(old.links.len(), 1);

    fleet.copy.switch_to(Echo);
    assert_eq!(outcome(in_flight).await, "200 0");
    assert_eq!(fleet.post().await, "200 0");
    until(|| old.links.is_empty()).await;
}

#[tokio::test]
async fn the_death_of_one_replica_fails_no_retryable_request() {
    let fleet = Fleet::start().await;
    let [first, _second] = fleet.tunnel_from().await;
    fleet.copy.switch_to(Hang);
    let mut sent = Vec::new();
    // On a busy machine a probe may be late, and the standby then gets the requests until the next one.
    while fleet.copy.received.borrow().len() < 200 {
        until(|| !fleet.gateway.upstream(0).health().is_down()).await;
        sent.extend((0..20).map(|_| fleet.gateway.send(request("GET", &[], ""))));
        until(|| fleet.copy.received.borrow().len() + fleet.standby.received.borrow().len() >= sent.len()).await;
    }
    first.death.cancel();
    until(|| fleet.links() == 1).await;
    fleet.copy.switch_to(Echo);
    let mut resent = 0;
    for request in sent {
        let response = request.await.unwrap().unwrap();
        assert_eq!(response.status(), 200);
        resent += usize::from(response.headers().contains_key("x-rayfleet-deliveries"));
    }
    assert!((1..200).contains(&resent), "{resent}");
}

#[tokio::test]
async fn another_member_gets_none_of_a_members_requests_and_nor_does_a_revoked_one() {
    let fleet = Fleet::start().await;
    let impostor = fleet.ingress_of("other");
    impostor.dial(fleet.tunnel_address).await;
    fleet.gateway.set(fleet.route_to(&impostor.listen().await));
    until(|| fleet.gateway.upstream(0).health().is_down()).await;
    assert_eq!(fleet.post().await, "200 1");

    fleet.tunnel_from::<1>().await;
    assert_eq!(fleet.post().await, "200 0");
    fleet.gateway.table.apply(StreamRoutesResponse {
        access: Some(AccessList {
            revoked_members: vec!["0".to_owned()],
            ..AccessList::default()
        }),
        ..StreamRoutesResponse::default()
    });
    until(|| fleet.links() == 0).await;
    assert_eq!(fleet.post().await, "200 1");
    assert_eq!(fleet.copy.received.borrow().len(), 1);
}

#[tokio::test]
async fn the_next_address_is_only_probed_and_is_reported() {
    let fleet = Fleet::start().await;
    let mut route = route(&[&fleet.standby]);
    route.backends[0].next_address = fleet.ingress_of("0").listen().await;
    fleet.gateway.set_until_probed(route).await;
    until(|| fleet.gateway.probe_results().iter().any(|result| result.next_answering)).await;
    assert_eq!(fleet.gateway.upstream(0).health(), Health::Healthy);
    assert_eq!(fleet.post().await, "200 0");
    assert!(fleet.copy.received.borrow().is_empty());
}

async fn dial(ingress: &MockIngress, credentials: &Credentials) -> Session<TcpStream> {
    let address = ingress.listen().await;
    let stream = TcpStream::connect(address.trim_start_matches("ingress://"))
        .await
        .unwrap();
    trust_in(Role::Member, credentials)
        .connect(stream, "ingress")
        .await
        .unwrap()
}

async fn is_let_in(ingress: &MockIngress, credentials: &Credentials) -> bool {
    let session = dial(ingress, credentials).await;
    LinkSet::new(Default::default()).add(session).await.is_ok()
}

#[tokio::test]
async fn a_refused_gateway_learns_the_cause_although_it_writes_before_it_reads() {
    let fleet = Fleet::start().await;
    let ingress = fleet.ingress_of("0");
    ingress.trust.set_revoked(&["stolen".to_owned()]);
    let mut stream = dial(&ingress, &fleet.authority.issue(Role::Gateway, "stolen"))
        .await
        .stream;
    // The ingress has refused it once there is something to read.
    stream.get_ref().0.peek(&mut [0]).await.unwrap();
    for frame in ["preface", "settings", "ping"] {
        stream.write_all(frame.as_bytes()).await.unwrap();
        stream.flush().await.unwrap();
    }
    let error = stream.read_u8().await.unwrap_err().to_string();
    assert!(error.contains("CertificateRevoked"), "{error}");
}

#[tokio::test]
async fn an_ingress_lets_in_only_this_fleets_gateways() {
    let fleet = Fleet::start().await;
    let ingress = fleet.ingress_of("0");
    ingress.trust.set_revoked(&["stolen".to_owned()]);
    assert!(is_let_in(&ingress, &fleet.authority.issue(Role::Gateway, "edge")).await);
    let foreign = Credentials {
        authority: fleet.authority.issue(Role::Gateway, "edge").authority,
        ..Authority::new().issue(Role::Gateway, "edge")
    };
    for refused in [
        fleet.authority.issue(Role::Gateway, "stolen"),
        fleet.authority.issue(Role::Member, "1"),
        fleet.authority.issue(Role::Admin, "admin"),
        foreign,
    ] {
        assert!(!is_let_in(&ingress, &refused).await);
    }
}

#[tokio::test]
async fn an_expired_certificate_counts_only_until_the_other_side_has_renewed_its_own() {
    let fleet = Fleet::start().await;
    let expired = |role, name| fleet.authority.issue_for_years(role, name, 2020, 2021);
    let gateway = expired(Role::Gateway, "edge");
    let ingress = MockIngress::new(&expired(Role::Member, "0"), fleet.copy.address);
    assert!(is_let_in(&ingress, &gateway).await);
    let renewed = fleet.authority.issue_for_years(Role::Member, "0", 2022, 3000);
    ingress.trust.set_credentials(&renewed).unwrap();
    assert!(!is_let_in(&ingress, &gateway).await);
}

#[tokio::test]
async fn a_kept_connection_gets_no_request_once_its_link_is_draining() {
    let fleet = Fleet::start().await;
    fleet.copy.switch_to(EchoKeepAlive);
    let [old] = fleet.tunnel_from().await;
    assert_eq!(fleet.post().await, "200 0");
    fleet.ingress_of("0").dial(fleet.tunnel_address).await;
    until(|| fleet.links() == 2).await;
    old.drain.cancel();
    until(|| fleet.links() == 1).await;
    assert_eq!(fleet.post().await, "200 0");
    let received = fleet.copy.received.borrow().clone();
    assert_ne!(received[0], received[1], "each names its connection");
}

#[tokio::test]
async fn a_link_is_replaced_when_a_ca_is_retired() {
    let fleet = Fleet::start().await;
    let [ingress] = fleet.tunnel_from().await;
    let successor = Authority::new().issue(Role::Member, "0");
    ingress.trust.set_credentials(&successor).unwrap();
    until(|| ingress.links.is_empty()).await;
}
