//! A gateway as it really is: its table, its probes and its requests.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use rand::{Rng, rngs::StdRng};
use rayfleet_control_plane::core::{Command, Observation, SessionId};
use rayfleet_planner::Time;
use rayfleet_proto::{
    AnswerCount, Backend, CopyRef, Fence, ProbeResult, RequestCounts, Route, ServiceCount, StreamRoutesRequest,
    StreamRoutesResponse, Tier,
};

use crate::{
    runtime::first_fence,
    service::{Quality, index_of, reference},
    world::{Clusters, World},
};

pub const GATEWAY: &str = "gateway";
const ANSWERS_EACH_SECOND: u64 = 5;

pub struct Gateway {
    pub is_cut_off: bool,
    /// No user sends requests.
    pub is_idle: bool,
    /// By service.
    pub entries: Vec<Entry>,
    pub fence: Fence,
    pub session: Option<SessionId>,
    /// The last epoch to which the table was offered.
    offered_in: u64,
}

/// What the gateway holds for one service.
#[derive(Default)]
pub struct Entry {
    route: Option<Route>,
    ever_answered: BTreeSet<String>,
    /// By member: when the last request was sent there, and when every one will have ended.
    pub requests: BTreeMap<String, (Time, Time)>,
    /// The same for the second RayCluster of an incremental update.
    pub new_cluster_requests: BTreeMap<String, (Time, Time)>,
    /// By member: the probe results that the control plane has been sent, for the copy and its second RayCluster.
    reported: BTreeMap<String, (bool, bool)>,
    /// Those of the last second.
    answers: Vec<AnswerCount>,
}

fn copy_ref(service: usize, member: &str) -> Option<CopyRef> {
    Some(CopyRef {
        service: reference(service),
        member: member.to_owned(),
    })
}

/// Weights count only among the primary backends.
fn share_of(backend: &Backend) -> u32 {
    if backend.tier() == Tier::Primary {
        backend.weight
    } else {
        0
    }
}

impl Entry {
    pub fn backends(&self) -> &[Backend] {
        self.route.as_ref().map_or(&[], |route| &route.backends)
    }

    pub fn is_routed(&self, member: &str) -> bool {
        self.backends().iter().any(|backend| backend.member == member)
    }

    pub fn weight(&self, member: &str) -> u32 {
        self.backends()
            .iter()
            .find(|backend| backend.member == member)
            .map_or(0, share_of)
    }

    /// Whether the second RayCluster in the member is sent requests.
    pub fn uses_new_cluster(&self, member: &str) -> bool {
        let mut backends = self.backends().iter().filter(|backend| backend.member == member);
        backends.any(|it| share_of(it) > 0 && it.new_cluster.as_ref().is_some_and(|new| new.traffic_percent > 0))
    }

    pub fn has_requests(&self, member: &str, now: Time) -> bool {
        self.requests.get(member).is_some_and(|(_, end)| *end > now)
    }

    /// A backend that stays keeps what its probes have found, and that is reported again.
    fn set_route(&mut self, route: Option<Route>) {
        let backends = || route.iter().flat_map(|route| &route.backends);
        self.ever_answered
            .retain(|member| backends().any(|backend| backend.member == *member));
        self.reported.clear();
        self.route = route;
    }

    /// One second's requests, of which some outlast the drain limit.
    fn serve(&mut self, service: usize, clusters: &Clusters, now: Time, random: &mut StdRng) {
        self.requests
            .retain(|member, _| clusters[member.as_str()].answers(service));
        self.new_cluster_requests
            .retain(|member, (_, end)| *end > now && clusters[member.as_str()].new_cluster(service).is_some());
        let backends = self.route.iter().flat_map(|route| &route.backends);
        for backend @ Backend { member, .. } in backends.filter(|backend| share_of(backend) > 0) {
            let cluster = &clusters[member.as_str()];
            let mut send = |requests: &mut BTreeMap<String, (Time, Time)>, revision, errs: bool| {
                let end = now + Duration::from_secs(if random.random_bool(0.03) { 30 } else { 2 });
                let (last, all_ended) = requests.entry(member.clone()).or_default();
                *last = now;
                *all_ended = end.max(*all_ended);
                self.answers.push(AnswerCount {
                    copy: copy_ref(service, member),
                    answers: ANSWERS_EACH_SECOND,
                    errors: if errs { ANSWERS_EACH_SECOND } else { 0 },
                    revision,
                    ..AnswerCount::default()
                });
            };
            let new = backend.new_cluster.as_ref().filter(|new| new.traffic_percent > 0);
            let new = new.zip(cluster.new_cluster(service));
            if let Some((new, quality)) = new {
                send(
                    &mut self.new_cluster_requests,
                    new.revision,
                    quality == Quality::AnswersWithErrors,
                );
            }
            if cluster.answers(service) && new.is_none_or(|(new, _)| new.traffic_percent < 100) {
                send(
                    &mut self.requests,
                    backend.revision,
                    cluster.answers_with_errors(service),
                );
            }
        }
    }

    /// Fills the primaries, and then the standbys in their order. A copy is full if load is left once it has its part.
    fn spread_load(&mut self, service: usize, mut load: u32, clusters: &mut Clusters) {
        for copy in clusters
            .values_mut()
            .filter_map(|cluster| cluster.copies.get_mut(&service))
        {
            copy.load = 0;
        }
        let mut backends: Vec<_> = self.route.iter().flat_map(|route| &route.backends).collect();
        backends.retain(|it| {
            matches!(it.tier(), Tier::Primary | Tier::Standby) && clusters[it.member.as_str()].answers(service)
        });
        backends.sort_by_key(|backend| (backend.tier(), backend.overflow_rank));
        for Backend { member, .. } in backends {
            let cluster = clusters.get_mut(member.as_str()).expect("a known member");
            let copy = cluster.copies.get_mut(&service).expect("it answers");
            copy.load = load.min(copy.max_replicas());
            load -= copy.load;
            if load > 0 {
                self.answers.push(AnswerCount {
                    copy: copy_ref(service, member),
                    was_full: true,
                    ..AnswerCount::default()
                });
            }
        }
    }

    fn probe(&mut self, service: usize, clusters: &Clusters) {
        for Backend { member, .. } in self.route.iter().flat_map(|route| &route.backends) {
            if clusters[member.as_str()].answers(service) {
                self.ever_answered.insert(member.clone());
            }
        }
    }

    fn report(&mut self, service: usize, clusters: &Clusters, now: Time, message: &mut StreamRoutesRequest) {
        for backend @ Backend { member, address, .. } in self.route.iter().flat_map(|route| &route.backends) {
            let cluster = &clusters[member.as_str()];
            let answering = cluster.answers(service);
            let new_cluster_answering = backend.new_cluster.is_some() && cluster.new_cluster(service).is_some();
            let found = (answering, new_cluster_answering);
            if self.reported.insert(member.clone(), found) != Some(found) {
                message.probes.push(ProbeResult {
                    copy: copy_ref(service, member),
                    address: address.clone(),
                    answering,
                    ever_answered: self.ever_answered.contains(member),
                    new_cluster_answering,
                    ..ProbeResult::default()
                });
            }
        }
        let draining = self
            .requests
            .keys()
            .filter(|member| self.weight(member) == 0 && self.has_requests(member, now));
        let of_new_clusters = self.new_cluster_requests.iter();
        let of_new_clusters = of_new_clusters.filter(|(member, (_, end))| *end > now && !self.uses_new_cluster(member));
        let draining = draining.chain(of_new_clusters.map(|(member, _)| member));
        message
            .draining
            .extend(draining.filter_map(|member| copy_ref(service, member)));
        let sum = |count: fn(&AnswerCount) -> u64| self.answers.iter().map(count).sum::<u64>() as u32;
        message.requests.push(ServiceCount {
            service: reference(service),
            counts: Some(RequestCounts {
                total: sum(|count| count.answers),
                failed: sum(|count| count.errors),
                ..RequestCounts::default()
            }),
        });
        message.answers.append(&mut self.answers);
    }
}

impl Gateway {
    pub fn new(services: usize) -> Self {
        let entries = (0..services).map(|_| Entry::default()).collect();
        Self {
            is_cut_off: false,
            is_idle: false,
            entries,
            fence: first_fence(),
            session: None,
            offered_in: 0,
        }
    }

    fn take(&mut self, update: StreamRoutesResponse) {
        self.fence
            .advance(update.fence.as_ref())
            .expect("a fence never goes back");
        let mut routes: BTreeMap<_, _> = update
            .removed
            .iter()
            .map(|service| (index_of(&service.name), None))
            .collect();
        if update.complete {
            routes.extend((0..self.entries.len()).map(|service| (service, None)));
        }
        for route in update.routes {
            routes.insert(
                index_of(&route.service.as_ref().expect("a route names its service").name),
                Some(route),
            );
        }
        for (service, route) in routes {
            self.entries[service].set_route(route);
        }
    }
}

impl World {
    /// One second of the gateway's life.
    pub fn run_gateway(&mut self) {
        if self.gateway.is_cut_off {
            self.gateway.session = None;
        } else if self.gateway.session.is_none() {
            self.connect_gateway();
        } else if self.random.random_bool(0.9)
            && let Some(update) = self.term.as_mut().and_then(|term| term.take_routes(false))
        {
            self.gateway.take(update);
        }
        for (service, entry) in self.gateway.entries.iter_mut().enumerate() {
            entry.probe(service, &self.clusters);
            entry.answers.clear();
            if !self.gateway.is_idle {
                entry.serve(service, &self.clusters, self.now, &mut self.random);
                entry.spread_load(service, self.services[service].load, &mut self.clusters);
            }
        }
        let Some(session) = self.gateway.session else { return };
        let mut message = StreamRoutesRequest {
            generation: self.gateway.fence.generation,
            ..Default::default()
        };
        for (service, entry) in self.gateway.entries.iter_mut().enumerate() {
            entry.report(service, &self.clusters, self.now, &mut message);
        }
        self.observe(Observation::Gateway {
            id: GATEWAY.into(),
            session,
            message,
        });
    }

    /// Before it takes the table of a newer epoch, the gateway offers its own, and connects again.
    fn connect_gateway(&mut self) {
        let session = self.new_session();
        let position = self.gateway.fence.position();
        self.insist(Command::ConnectGateway {
            id: GATEWAY.into(),
            record: Default::default(),
            tunnel_address: None,
            is_position_proven: true,
            session,
            position,
        });
        let Some(table) = self.term.as_mut().and_then(|term| term.take_routes(true)) else {
            return;
        };
        let epoch = table.fence.as_ref().map_or(0, |fence| fence.epoch);
        let has_table = position.epoch > 0;
        if has_table && epoch > position.epoch.max(self.gateway.offered_in) {
            let routes = self
                .gateway
                .entries
                .iter()
                .filter_map(|entry| entry.route.clone())
                .collect();
            if self
                .command(Command::OfferRoutes {
                    position,
                    routes,
                    revoked: Default::default(),
                })
                .is_ok()
            {
                self.gateway.offered_in = epoch;
            }
            return;
        }
        self.gateway.take(table);
        self.gateway.session = Some(session);
    }
}
