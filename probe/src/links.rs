//! This program's links to member ingresses. All the copies in a member share them.

use std::{
    collections::HashMap,
    convert::Infallible,
    io,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use backon::{BackoffBuilder, ExponentialBuilder};
use parking_lot::Mutex;
use rayfleet_link::{LinkSet, Trust, accept_peers};
use rayfleet_startup::join::Role;
use tokio::{net::TcpListener, time::sleep};
use tokio_util::task::AbortOnDropHandle;

use crate::{Address, Dialer, Endpoint, Scheme};

/// Several, so that one lost packet does not stall every stream, and so that they reach both replicas of the ingress.
const DIALLED_LINKS: usize = 4;
const FIRST_DIAL_WITHIN: Duration = Duration::from_secs(5);
/// A member redials a gateway that has restarted within about a second, and may need some tries behind a load balancer.
const FIRST_TUNNEL_WITHIN: Duration = Duration::from_secs(10);

pub struct Links {
    pub trust: Arc<Trust>,
    takes_tunnels: AtomicBool,
    dialled: Mutex<HashMap<(String, Address), Weak<Dialled>>>,
    tunnels: Mutex<HashMap<String, Weak<LinkSet>>>,
}

pub(crate) struct Dialled {
    set: Arc<LinkSet>,
    _dialling: AbortOnDropHandle<Infallible>,
}

/// Links are dialled for as long as one of these exists for their member.
pub(crate) enum MemberLinks {
    Dialled(Arc<Dialled>),
    Tunnel(Arc<LinkSet>),
}

impl MemberLinks {
    pub fn set(&self) -> &LinkSet {
        match self {
            Self::Dialled(dialled) => &dialled.set,
            Self::Tunnel(set) => set,
        }
    }
}

impl Links {
    pub(crate) fn new() -> Arc<Self> {
        Arc::new(Self {
            trust: Trust::new(Role::Member),
            takes_tunnels: AtomicBool::new(false),
            dialled: Mutex::default(),
            tunnels: Mutex::default(),
        })
    }

    /// Takes the links that members dial. Call it before the first [`Endpoint`] is made.
    pub fn accept_tunnels(self: &Arc<Self>, listener: TcpListener) {
        self.takes_tunnels.store(true, Ordering::Relaxed);
        let links = self.clone();
        tokio::spawn(accept_peers(listener, self.trust.clone(), move |session| {
            // The link keeps its set, so that a copy which is placed in the member later finds it.
            let set = links.tunnels_of(&session.peer.name);
            async move {
                if let Ok(ended) = set.add(session).await {
                    ended.await;
                }
            }
        }));
    }

    /// Whether some member is still expected to dial in.
    pub fn awaits_tunnels(&self) -> bool {
        let tunnels = self.tunnels.lock();
        tunnels.values().filter_map(Weak::upgrade).any(|set| set.is_awaited())
    }

    /// The number of links that answer, by member.
    pub fn counts(&self) -> HashMap<String, usize> {
        let mut counts = HashMap::new();
        for ((member, _), dialled) in self.dialled.lock().iter() {
            if let Some(dialled) = dialled.upgrade() {
                *counts.entry(member.clone()).or_default() += dialled.set.answering();
            }
        }
        for (member, set) in self.tunnels.lock().iter() {
            if let Some(set) = set.upgrade() {
                *counts.entry(member.clone()).or_default() += set.answering();
            }
        }
        counts
    }

    /// `None` if the address is not that of a member ingress.
    pub(crate) fn to_member(&self, dialer: &Dialer, member: &str, address: &Address) -> Option<MemberLinks> {
        match address.scheme() {
            Scheme::Http | Scheme::Https => None,
            Scheme::Ingress => Some(MemberLinks::Dialled(self.dialled_to(dialer, member, address))),
            Scheme::Tunnel => Some(MemberLinks::Tunnel(self.tunnels_of(member))),
        }
    }

    fn tunnels_of(&self, member: &str) -> Arc<LinkSet> {
        let mut tunnels = self.tunnels.lock();
        if let Some(set) = tunnels.get(member).and_then(Weak::upgrade) {
            return set;
        }
        let set = LinkSet::new(FIRST_TUNNEL_WITHIN);
        if !self.takes_tunnels.load(Ordering::Relaxed) {
            let cause = "its member has no address, and this gateway has no --tunnel-listen";
            set.record_failure(&io::Error::new(io::ErrorKind::PermissionDenied, cause));
        }
        tunnels.retain(|_, set| set.strong_count() > 0);
        tunnels.insert(member.to_owned(), Arc::downgrade(&set));
        set
    }

    fn dialled_to(&self, dialer: &Dialer, member: &str, address: &Address) -> Arc<Dialled> {
        let key = (member.to_owned(), address.clone());
        let mut all = self.dialled.lock();
        if let Some(dialled) = all.get(&key).and_then(Weak::upgrade) {
            return dialled;
        }
        let set = LinkSet::new(FIRST_DIAL_WITHIN);
        let ingress = Endpoint::direct(dialer.clone(), address.clone());
        let dialling = keep_dialling(set.clone(), ingress, self.trust.clone(), member.to_owned());
        let dialled = Arc::new(Dialled {
            set,
            _dialling: AbortOnDropHandle::new(tokio::spawn(dialling)),
        });
        all.retain(|_, dialled| dialled.strong_count() > 0);
        all.insert(key, Arc::downgrade(&dialled));
        dialled
    }
}

async fn keep_dialling(set: Arc<LinkSet>, ingress: Endpoint, trust: Arc<Trust>, member: String) -> Infallible {
    let max_delay = Duration::from_millis(500);
    let backoff = ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(20))
        .with_max_delay(max_delay)
        .with_jitter()
        .without_max_times();
    let mut delays = backoff.build();
    loop {
        set.until_fewer_than(DIALLED_LINKS).await;
        let dial = async {
            let (host, _) = ingress.address.host_and_port();
            let session = trust.connect_to_member(ingress.open().await?, host, &member).await?;
            set.add(session).await.map(drop)
        };
        match dial.await {
            Ok(()) => delays = backoff.build(),
            Err(cause) => set.record_failure(&cause),
        }
        sleep(delays.next().unwrap_or(max_delay)).await;
    }
}
