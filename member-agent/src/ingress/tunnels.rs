//! A member without an address dials the gateways. Several replicas may share one address, behind a load balancer, so it
//! dials that address until it has reached each of them.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    convert::Infallible,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use anyhow::{Context, Result};
use backon::{BackoffBuilder, ExponentialBuilder};
use futures::{StreamExt, stream::FuturesUnordered};
use http::Uri;
use rayfleet_link::{LinkState, Session};
use rayfleet_startup::{connect, process::describe};
use tokio::{
    net::TcpStream,
    sync::watch,
    time::{Instant, sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use super::Ingress;

/// Several, so that one lost packet does not stall every stream.
const LINKS_PER_REPLICA: usize = 2;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// Before jitter, which can double it. A gateway waits 10 s for its tunnels when it starts.
const MAX_DELAY: Duration = Duration::from_secs(2);
/// A replica that has said goodbye is looked for this long, since it may be restarting while the control plane is down.
const REMEMBERED_FOR: Duration = Duration::from_secs(120);
/// With no replica missing, the address is still dialled this often, in case there is one that nobody has told of.
const EXPLORE_INTERVAL: Duration = Duration::from_secs(30);

pub(super) async fn keep_open(ingress: Arc<Ingress>) {
    let mut admissions = ingress.state.admission.subscribe();
    let mut running = HashMap::new();
    loop {
        let listed = admissions.borrow_and_update().clone();
        let listed = listed.map(|admission| admission.gateways.tunnels).unwrap_or_default();
        running.retain(|address, _| listed.iter().any(|tunnel| tunnel.address == *address));
        for tunnel in listed {
            let (expected, _) = running.entry(tunnel.address).or_insert_with_key(|address| {
                let (sender, expected) = watch::channel(Vec::new());
                let dialler = Dialler::new(ingress.clone(), address.clone(), expected);
                (sender, AbortOnDropHandle::new(tokio::spawn(dialler.run())))
            });
            expected.send_replace(tunnel.replicas);
        }
        if admissions.changed().await.is_err() {
            return;
        }
    }
}

/// The links through one address.
#[derive(Default)]
struct OpenLinks {
    /// The replica's id and the link's state, by a number of the link's own.
    links: BTreeMap<u64, (String, LinkState)>,
    /// When each replica last lost a link.
    lost: BTreeMap<String, Instant>,
}

impl OpenLinks {
    fn needs(&self, replica: &str) -> bool {
        let answering = self
            .links
            .values()
            .filter(|(id, state)| id == replica && *state == LinkState::Answering);
        answering.count() < LINKS_PER_REPLICA
    }

    fn replicas<'a>(&'a self, expected: &'a [String]) -> BTreeSet<&'a String> {
        let recent = self.lost.iter().filter(|(_, at)| at.elapsed() < REMEMBERED_FOR);
        let linked = self.links.values().map(|(id, _)| id);
        recent.map(|(id, _)| id).chain(linked).chain(expected).collect()
    }
}

struct Dialler {
    ingress: Arc<Ingress>,
    address: String,
    /// The ids of the replicas that the control plane knows behind the address.
    expected: watch::Receiver<Vec<String>>,
    open: watch::Sender<OpenLinks>,
    dialled: u64,
    last_cause: String,
}

impl Dialler {
    fn new(ingress: Arc<Ingress>, address: String, expected: watch::Receiver<Vec<String>>) -> Self {
        Self {
            ingress,
            address,
            expected,
            open: watch::Sender::default(),
            dialled: 0,
            last_cause: String::new(),
        }
    }

    fn is_complete(&self) -> bool {
        let expected = self.expected.borrow();
        let open = self.open.borrow();
        let replicas = open.replicas(&expected);
        !replicas.is_empty() && !replicas.iter().any(|replica| open.needs(replica))
    }

    async fn run(mut self) -> Infallible {
        let backoff = ExponentialBuilder::new()
            .with_min_delay(Duration::from_millis(50))
            .with_max_delay(MAX_DELAY)
            .with_jitter()
            .without_max_times();
        let mut delays = backoff.build();
        loop {
            self.dial_round().await;
            tokio::select! {
                () = sleep(delays.next().unwrap_or(MAX_DELAY)) => {}
                Ok(()) = self.expected.changed() => delays = backoff.build(),
            }
            if self.is_complete() {
                delays = backoff.build();
                let _ = timeout(EXPLORE_INTERVAL, self.until_incomplete()).await;
            }
        }
    }

    async fn until_incomplete(&mut self) {
        let mut links = self.open.subscribe();
        while self.is_complete() {
            tokio::select! {
                _ = links.changed() => {}
                Ok(()) = self.expected.changed() => {}
            }
        }
    }

    /// Dials as often as it takes to reach each replica, if the load balancer takes them in turn. The dials overlap, so that
    /// one to a replica that is gone holds up no other.
    async fn dial_round(&mut self) {
        let replicas = self.open.borrow().replicas(&self.expected.borrow()).len();
        let dial = |_| dial(self.ingress.clone(), self.address.clone());
        let mut attempts: FuturesUnordered<_> = (0..replicas.max(1) * LINKS_PER_REPLICA).map(dial).collect();
        while let Some(outcome) = attempts.next().await {
            match outcome {
                Ok(session) => self.keep_if_needed(session),
                Err(error) => self.record_failure(&error),
            }
        }
    }

    fn record_failure(&mut self, error: &anyhow::Error) {
        let cause = describe(error);
        if cause != self.last_cause {
            tracing::warn!(
                address = self.address,
                cause,
                "cannot open a tunnel to a gateway; trying again"
            );
            self.last_cause = cause;
        }
    }

    fn keep_if_needed(&mut self, session: Session<TcpStream>) {
        self.last_cause.clear();
        let replica = session.peer.id.clone();
        if !self.open.borrow().needs(&replica) {
            return;
        }
        self.dialled += 1;
        let number = self.dialled;
        let open = self.open.clone();
        open.send_modify(|open| drop(open.links.insert(number, (replica.clone(), LinkState::Answering))));
        let ingress = self.ingress.clone();
        tokio::spawn(async move {
            let has_tunnelled = ingress.state.has_tunnelled.clone();
            let report = |state| {
                has_tunnelled.store(true, Ordering::Relaxed);
                open.send_if_modified(|open| {
                    let link = open.links.get_mut(&number);
                    link.is_some_and(|(_, before)| std::mem::replace(before, state) != state)
                });
            };
            ingress.serve(session, report).await;
            open.send_modify(|open| {
                open.links.remove(&number);
                open.lost.retain(|_, at| at.elapsed() < REMEMBERED_FOR);
                open.lost.insert(replica, Instant::now());
            });
        });
    }
}

async fn dial(ingress: Arc<Ingress>, address: String) -> Result<Session<TcpStream>> {
    let uri: Uri = format!("https://{address}").parse()?;
    let host = uri.host().unwrap_or_default().trim_matches(['[', ']']).to_owned();
    let stream = timeout(CONNECT_TIMEOUT, connect::dial(uri))
        .await
        .context("connecting")??;
    Ok(ingress.trust.connect(stream.into_inner(), &host).await?)
}
