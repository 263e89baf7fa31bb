//! The fleet's state, and the one task that changes it. API calls reach it through [`Fleet`].

mod agenda;
mod answers;
mod apply;
mod catalog;
mod clusters;
mod controls;
mod decisions;
mod differences;
mod enrolment;
mod events;
mod gateways;
mod hosts;
mod members;
mod orders;
mod planning;
mod rehearsals;
mod reports;
mod root;
mod routes;
mod service;
mod status;
mod strays;
mod templates;
mod trace;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use anyhow::Result;
use futures::future::BoxFuture;
use rayfleet_kuberay_api::ComputeTemplate;
use rayfleet_planner::{self as planner, Catalog, Time};
use rayfleet_probe::Dialer;
use rayfleet_proto as proto;
use rayfleet_resources::names::ObjectKey;
use tokio::{
    sync::{mpsc, oneshot},
    time::{MissedTickBehavior, interval},
};
use tonic::Status;
use tracing::{Instrument, Span};

use self::{agenda::Agenda, gateways::Gateways, hosts::Hosts, members::Members, service::Service};
pub use self::{
    apply::Claim,
    events::{DECISIONS, Events},
    orders::Order,
    status::Shown,
    trace::Traced,
};
use crate::{
    access::Registry,
    board::Board,
    clock,
    store::{
        self, Snapshot, Store, Writer,
        records::{MemberRecord, Root, SettingsRecord, TokenRecord},
    },
};

/// Callers wait when this many calls are queued.
const QUEUE_LENGTH: usize = 4096;
/// How often timers and silences are checked.
const TICK: Duration = Duration::from_millis(50);
/// A longer gap between ticks means that this process stood still, and could not have heard anyone.
const STALL: Duration = Duration::from_secs(1);

type Call = Box<dyn for<'a> FnOnce(&'a mut Coordinator) -> BoxFuture<'a, ()> + Send>;

#[derive(Clone)]
pub struct Fleet {
    calls: mpsc::Sender<Call>,
    fence: proto::Fence,
    pub statuses: Arc<Board<Shown>>,
    pub routes: Arc<Board<Traced<proto::Route>>>,
    pub registry: Registry,
    /// Only for reading.
    pub store: Arc<dyn Store>,
}

/// Owns everything. A change is stored first and published second, so nobody acts on what a crash could undo.
pub struct Coordinator {
    calls: mpsc::Receiver<Call>,
    writer: Writer,
    dialer: Dialer,
    services: BTreeMap<ObjectKey, Box<Service>>,
    hosts: Hosts,
    /// The services whose records cannot be read, with the cause. Nothing is done about their copies.
    damaged: BTreeMap<ObjectKey, String>,
    unreadable_members: BTreeSet<String>,
    inherited: BTreeMap<ObjectKey, proto::Route>,
    has_stray_news: bool,
    clusters: BTreeMap<ObjectKey, clusters::Pinned>,
    has_gone_clusters: bool,
    /// By `NAMESPACE/NAME`.
    templates: BTreeMap<String, ComputeTemplate>,
    /// As in [`SettingsRecord`].
    review: Option<proto::Position>,
    root: Root,
    /// What is stored must be read anew.
    has_ended: bool,
    /// Who has ordered what is being done, if anyone.
    actor: String,
    registry: Registry,
    tokens: BTreeMap<String, TokenRecord>,
    members: Members,
    /// The members, their room and the fleet's settings, as the planner sees them.
    view: planner::Fleet,
    events: Events,
    gateways: Gateways,
    agenda: Agenda,
    statuses: Arc<Board<Shown>>,
    routes: Arc<Board<Traced<proto::Route>>>,
}

pub async fn open(
    store: Arc<dyn Store>,
    mut stored: Snapshot,
    root: Root,
    dialer: Dialer,
    hosted_in: Option<String>,
) -> Result<(Fleet, Coordinator)> {
    // If they cannot be read, the fleet may have been in review.
    let settings = stored
        .take_each::<SettingsRecord>()
        .next()
        .map(|(_, it)| it.unwrap_or(SettingsRecord::after_restore(proto::Position::default())));
    let settings = settings.unwrap_or_default();
    let members: Vec<_> = stored.take_each::<MemberRecord>().collect();
    let mut unreadable_members = BTreeSet::new();
    for (name, cause) in members.iter().filter_map(|(name, it)| Some((name, it.as_ref().err()?))) {
        tracing::error!(cause, "ignoring a record");
        unreadable_members.insert(name.clone());
    }
    let (services, damaged) = Service::load_all(&mut stored, &unreadable_members);
    let fence = proto::Fence { fleet_id: root.id.clone(), epoch: root.epoch, generation: 0 };
    let inherited = stored.take::<proto::Route>().into_values();
    let now = clock::now();
    let (sender, calls) = mpsc::channel(QUEUE_LENGTH);
    let mut coordinator = Coordinator {
        calls,
        writer: Writer::new(store.clone(), stored.revision),
        dialer,
        services,
        hosts: Hosts::default(),
        damaged,
        unreadable_members,
        inherited: inherited.filter_map(|route| Some((service_key(route.service.as_ref())?, route))).collect(),
        has_stray_news: false,
        clusters: clusters::load(&mut stored),
        has_gone_clusters: false,
        templates: stored.take(),
        review: settings.review,
        root,
        has_ended: false,
        actor: String::new(),
        registry: Registry::new(stored.take()),
        tokens: stored.take(),
        members: Members::default(),
        view: planner::Fleet { is_frozen: settings.frozen, control_plane_in: hosted_in, ..planner::Fleet::default() },
        events: Events::new(stored.take()),
        gateways: Gateways::new(stored.take(), now),
        agenda: Agenda::default(),
        statuses: Board::with_history(stored.revision),
        routes: Board::new(stored.revision),
    };
    for (name, record) in members.into_iter().filter_map(|(name, it)| Some((name, it.ok()?))) {
        coordinator.admit_member(&name, record, now);
    }
    coordinator.study_specs();
    for (key, service) in &coordinator.services {
        coordinator.view.reserve(service.desired(key), &service.plan, &service.plan);
        coordinator.hosts.replace(key, None, &service.record);
    }

    coordinator.agenda.note_change_of_members();
    coordinator.post_all_clusters();
    // Before anyone can connect, so that the first route table is the whole one.
    coordinator.note_change_for_all();
    coordinator.replan().await?;
    coordinator.post_routes(coordinator.inherited.keys().chain(coordinator.damaged.keys()).cloned().collect());
    let damaged = coordinator.damaged.iter().map(|(key, cause)| (key.clone(), Some(status::of_damaged(key, cause))));
    coordinator.statuses.post(stored.revision, damaged);
    let fleet = Fleet {
        calls: sender,
        fence,
        store,
        registry: coordinator.registry.clone(),
        statuses: coordinator.statuses.clone(),
        routes: coordinator.routes.clone(),
    };
    Ok((fleet, coordinator))
}

impl Fleet {
    pub fn fence(&self, generation: u64) -> proto::Fence {
        proto::Fence { generation, ..self.fence.clone() }
    }

    /// Runs `work` in the coordinator's task. It finishes there even if the caller goes away, so that the store
    /// and the memory cannot come apart.
    pub async fn call<T: Send + 'static>(
        &self,
        work: impl for<'a> FnOnce(&'a mut Coordinator) -> BoxFuture<'a, Result<T, Status>> + Send + 'static,
    ) -> Result<T, Status> {
        let stopping = || Status::unavailable("the control plane is stopping, or another replica takes over");
        let (reply, answer) = oneshot::channel();
        let call: Call = Box::new(|coordinator| Box::pin(async { drop(reply.send(work(coordinator).await)) }));
        self.calls.send(call).await.map_err(|_| stopping())?;
        answer.await.map_err(|_| stopping())?
    }

    /// [`Self::call`] for a change, whose events name who has ordered it.
    pub async fn order<T: Send + 'static>(
        &self,
        actor: &str,
        work: impl for<'a> FnOnce(&'a mut Coordinator) -> BoxFuture<'a, Result<T, Status>> + Send + 'static,
    ) -> Result<T, Status> {
        let (actor, span) = (actor.to_owned(), Span::current());
        self.call(|coordinator| {
            Box::pin(async {
                coordinator.actor = actor;
                let outcome = work(coordinator).instrument(span).await;
                coordinator.actor.clear();
                outcome
            })
        })
        .await
    }

    /// [`Self::call`] for work that does not touch the store.
    pub async fn with<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Coordinator) -> Result<T, Status> + Send + 'static,
    ) -> Result<T, Status> {
        self.call(|coordinator| Box::pin(std::future::ready(work(coordinator)))).await
    }
}

impl Coordinator {
    /// On every core, since working out what each service needs is most of a start.
    fn study_specs(&self) {
        let services: Vec<_> = self.services.values().collect();
        let cores = std::thread::available_parallelism().map_or(1, Into::into);
        std::thread::scope(|scope| {
            for share in services.chunks(services.len().div_ceil(cores).max(1)) {
                scope.spawn(move || share.iter().for_each(|it| _ = it.catalog.may_name_objects(it.record.revision)));
            }
        });
    }

    /// Returns when the store fails or the root changes. Starting again from what is stored is then the safe way on.
    pub async fn run(mut self) -> Result<(), store::Error> {
        let mut ticks = interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut last_tick = clock::now();
        // Nobody could connect while the store was being read.
        self.excuse_members(last_tick);
        self.gateways.excuse_silence(last_tick);
        let stale = self.agenda.stale.clone();
        loop {
            let is_tick = tokio::select! {
                biased;
                _ = ticks.tick() => true,
                Some(call) = self.calls.recv() => {
                    call(&mut self).await;
                    false
                }
                () = stale.added.notified() => false,
            };
            // Heartbeats that have already arrived count before anyone is judged.
            for _ in 0..self.calls.len() {
                if self.writer.failure().is_none()
                    && !self.has_ended
                    && let Ok(call) = self.calls.try_recv()
                {
                    call(&mut self).await;
                }
            }
            self.writer.failure().cloned().map_or(Ok(()), Err)?;
            if self.has_ended {
                return Ok(());
            }
            if is_tick {
                let now = clock::now();
                self.tick(now, now > last_tick + STALL).await?;
                last_tick = now;
            }
            self.replan_a_slice().await?;
        }
    }

    async fn tick(&mut self, now: Time, has_stalled: bool) -> Result<(), store::Error> {
        if has_stalled {
            tracing::warn!("this process stood still; members get a fresh grace period");
            self.excuse_members(now);
            self.gateways.excuse_silence(now);
        }
        self.check_members(now);
        self.agenda.fire_timers(now);
        self.rehearse_next();
        if std::mem::take(&mut self.has_stray_news) {
            self.tend_inherited().await?;
        }
        if std::mem::take(&mut self.has_gone_clusters) {
            self.bury_clusters().await?;
        }
        self.check_overlap(now).await?;
        self.check_gateways(now).await
    }
}

impl From<store::Error> for Status {
    fn from(error: store::Error) -> Self {
        Self::unavailable(format!("{error}. The change may or may not have been stored"))
    }
}

fn service_ref(key: &ObjectKey) -> Option<proto::ServiceRef> {
    Some(proto::ServiceRef::new(&key.namespace, &key.name))
}

fn not_found(key: &ObjectKey) -> Status {
    Status::not_found(format!("there is no service {key}"))
}

fn service_key(service: Option<&proto::ServiceRef>) -> Option<ObjectKey> {
    service.map(|service| ObjectKey::new(&service.namespace, &service.name))
}
