//! Joins the parts, and lets time pass a second at a time.

use std::{collections::BTreeMap, fmt::Display, time::Duration};

use rand::{SeedableRng, rngs::StdRng};
use rayfleet_control_plane::{
    core::Observation,
    store::{
        Contents, Transaction,
        records::{AuthorityRecord, Root, StoredKey},
    },
};
use rayfleet_planner::{Plan, Time};
use rayfleet_startup::join::Role;
use serde_json::{Value, json};

use crate::{
    agent::Agent,
    checker::{self, plans::PlanCheck},
    cluster::Cluster,
    gateway::{GATEWAY, Gateway},
    restore::RestoreMode,
    runtime::{Crash, FLEET_ID, Term},
    service::{Service, pick},
    store::Store,
};

pub const MEMBERS: [&str; 5] = ["a", "b", "c", "d", "e"];
pub const SECOND: Duration = Duration::from_secs(1);

pub type Clusters = BTreeMap<&'static str, Cluster>;

pub struct World {
    pub now: Time,
    pub random: StdRng,
    pub services: Vec<Service>,
    pub clusters: Clusters,
    pub agents: BTreeMap<&'static str, Agent>,
    pub gateway: Gateway,

    pub store: Store,
    /// `None` while the control plane is down.
    pub term: Option<Term>,
    pub crash: Option<Crash>,
    /// The control plane has crashed, and starts again in the next second.
    pub is_restart_due: bool,
    pub sessions: u64,
    pub backup: Option<Contents>,
    pub restore_mode: Option<RestoreMode>,

    pub last_change_of_plan: Time,
    seed: u64,
    is_telling: bool,
}

/// What is new in `after`, for telling a seed's story.
fn changes(before: &Value, after: &Value) -> Value {
    let Some(fields) = after.as_object() else {
        return after.clone();
    };
    let is_news =
        |(name, value): &(&String, &Value)| before[name] != **value && (before.is_object() || **value != false);
    fields
        .iter()
        .filter(is_news)
        .map(|(name, value)| (name.clone(), changes(&before[name], value)))
        .collect()
}

fn new_store(services: usize, now: Time) -> Store {
    let authority = AuthorityRecord {
        certificate: String::new(),
        key: StoredKey::Plain(String::new()),
    };
    let mut transaction = Transaction::default();
    transaction.put("", &Root::new(FLEET_ID.into(), authority, now));
    Store::new(services, &transaction.encode().expect("a root can be encoded"))
}

impl World {
    /// A fleet that everyone has joined, and to which the services have just been applied.
    pub fn new(seed: u64, is_telling: bool, services: impl FnOnce(&mut StdRng) -> Vec<Service>) -> Self {
        let mut random = StdRng::seed_from_u64(seed);
        let now = Time(1_000_000);
        let services = services(&mut random);
        let mut world = Self {
            now,
            clusters: MEMBERS
                .map(|name| (name, Cluster::with_gpus(pick(&mut random, &[1, 2, 2]))))
                .into(),
            random,
            agents: MEMBERS.map(|name| (name, Agent::new())).into(),
            gateway: Gateway::new(services.len()),
            store: new_store(services.len(), now),
            services,
            term: None,
            crash: None,
            is_restart_due: false,
            sessions: 0,
            backup: None,
            restore_mode: None,
            last_change_of_plan: now,
            seed,
            is_telling,
        };
        world.restart_control_plane();
        world.join(Role::Gateway, GATEWAY);
        MEMBERS.into_iter().for_each(|member| world.join(Role::Member, member));
        for service in 0..world.services.len() {
            world.tell(|| world.services[service].settings.to_string());
            world.apply(service);
        }
        world.tick();
        world
    }

    pub fn tell(&self, story: impl FnOnce() -> String) {
        if self.is_telling {
            println!("{:5} {}", self.now.0 / 1000, story());
        }
    }

    #[track_caller]
    pub fn require(&self, holds: bool, rule: impl Display) {
        assert!(holds, "seed {} at {} s: {rule}", self.seed, self.now.0 / 1000);
    }

    pub fn cluster(&mut self, member: &str) -> &mut Cluster {
        self.clusters.get_mut(member).expect("a known member")
    }

    /// As in the runtime, the core hears all that has arrived before it is told the time.
    pub fn tick(&mut self) {
        self.now = self.now + SECOND;
        if self.is_restart_due {
            self.restart_control_plane();
        }
        self.clusters.values_mut().for_each(|cluster| cluster.work(self.now));
        self.run_gateway();
        MEMBERS.into_iter().for_each(|member| self.run_agent(member));
        self.run_probers();
        self.observe(Observation::Tick);
        self.plan_until_idle();
        checker::idle::check(self);
        self.check_restore_mode();
    }

    /// A service's plan has just been committed.
    pub fn note_plan(&mut self, service: usize, before: &Plan, is_command: bool) {
        let after = &self.store.services[service].plan;
        self.tell(|| {
            format!(
                "service {service}: {:?} {}",
                after.copies.keys(),
                changes(&json!(before), &json!(after))
            )
        });
        PlanCheck::run(self, service, before, is_command);
        if let Some(term) = &mut self.term {
            term.delivered.drop_outdated(service, before, after);
        }
        self.last_change_of_plan = self.now;
    }
}
