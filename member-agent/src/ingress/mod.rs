//! The member ingress: the one way in which the fleet's gateways reach this member's copies.

pub mod program;
mod proxies;
mod state;
mod tunnels;

use std::{io, sync::Arc, time::Duration};

use anyhow::Result;
use rayfleet_link::{IngressLink, LinkState, Session, Target, Trust, accept_peers};
use rayfleet_probe::{Address, Connection, Connector, DialOptions, Dialer, Endpoint, Path};
use rayfleet_startup::join::Role;
use tokio::{
    net::{TcpListener, TcpStream},
    time::timeout,
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

pub use self::state::State;

/// How gateways and the ingress find each other.
pub enum Entrance {
    Listener(TcpListener),
    Tunnels,
}

/// Ends an ingress without cutting a request.
#[derive(Clone, Default)]
pub struct Drain {
    has_begun: CancellationToken,
    links: TaskTracker,
}

impl Drain {
    pub async fn run(&self, limit: Duration) {
        self.has_begun.cancel();
        self.links.close();
        if timeout(limit, self.links.wait()).await.is_err() {
            tracing::warn!(
                links = self.links.len(),
                "cutting the requests that are still in flight"
            );
        }
    }
}

pub struct Ingress {
    state: State,
    trust: Arc<Trust>,
    pods: Connector,
    agent: Endpoint,
    drain: Drain,
}

impl Ingress {
    /// `agent` is where the agent takes the calls that wake a standby.
    pub fn start(state: State, entrance: Entrance, agent: Address, drain: Drain) -> Result<()> {
        // A bare agent serves the ingress itself, and is reached on loopback.
        let dialer = Dialer::new(&DialOptions {
            allow_loopback: true,
            copy_ca: None,
        })?;
        let ingress = Arc::new(Self {
            state,
            trust: Trust::new(Role::Gateway),
            pods: Connector::new(dialer.clone()),
            agent: Endpoint::direct(dialer, agent),
            drain,
        });
        tokio::spawn(ingress.clone().follow_admission());
        let has_begun = ingress.drain.has_begun.clone();
        tokio::spawn(has_begun.run_until_cancelled_owned(ingress.make_links(entrance)));
        Ok(())
    }

    async fn follow_admission(self: Arc<Self>) {
        let mut admissions = self.state.admission.subscribe();
        loop {
            if let Some(admission) = &*admissions.borrow_and_update() {
                admission.apply_to(&self.trust);
            }
            if admissions.changed().await.is_err() {
                return;
            }
        }
    }

    async fn make_links(self: Arc<Self>, entrance: Entrance) {
        match entrance {
            Entrance::Listener(listener) => {
                let trust = self.trust.clone();
                accept_peers(listener, trust, move |session| self.clone().serve(session, |_| {})).await;
            }
            Entrance::Tunnels => tunnels::keep_open(self).await,
        }
    }

    async fn serve(self: Arc<Self>, session: Session<TcpStream>, report: impl FnMut(LinkState)) {
        let _open = self.drain.links.token();
        let gateway = session.peer.name.clone();
        let link = IngressLink {
            drain: self.drain.has_begun.clone(),
            connect: |target| self.clone().connect(target),
        };
        if let Err(cause) = link.serve(session, report).await {
            tracing::debug!(gateway, %cause, "a link ended");
        }
    }

    async fn connect(self: Arc<Self>, target: Target) -> io::Result<Connection> {
        let Target::Copy { namespace, name, port } = target else {
            return self.agent.open().await;
        };
        let fleet_id = self
            .state
            .admission
            .borrow()
            .as_ref()
            .map(|it| it.identity.fleet_id.clone());
        let fleet_id = fleet_id.unwrap_or_default();
        let mut addresses = self
            .state
            .proxies
            .borrow()
            .addresses(&fleet_id, &namespace, &name, port);
        if !addresses.is_empty() {
            let first = rand::random_range(0..addresses.len());
            addresses.rotate_left(first);
        }
        let paths: Vec<_> = addresses.into_iter().map(Path::Socket).collect();
        self.pods.connect_to_any(&paths).await
    }
}
