//! What makes a `FleetService` wrong, and what makes it worth a warning.

use std::collections::BTreeSet;

use super::{Capacity, Failback, Failover, FleetService, FleetServiceSpec, Period, Rollout, Strategy};
use crate::{
    Problems, names,
    ray::{
        RayServiceSpec,
        annotations::Annotations,
        healing::{Healing, SHORTEST_PERIOD},
        is_managed_elsewhere,
    },
};

/// A service is one record in the store, and etcd's requests hold 1.5 MiB.
const MAX_SERVICE_BYTES: usize = 512 << 10;
const MAX_HOSTS: usize = 64;
const UNSUPPORTED: &str = "is not supported by this version";

impl FleetService {
    /// Fields are named as in a `FleetService` manifest.
    pub fn problems(&self) -> Problems {
        let mut problems = Problems::default();
        problems.check("metadata.name", names::service_name(&self.key.name, RayServiceSpec::LONGEST_NAME));
        problems.check("metadata.namespace", names::dns_label(&self.key.namespace));
        names::check_labels(&mut problems, "metadata.labels", &self.labels);
        problems.nest("", Healing::read(&self.annotations).1);
        problems.nest("spec", self.spec.problems(&self.annotations));
        let size = serde_json::json!([self.labels, self.annotations, self.spec]).to_string().len();
        let cause =
            format_args!("the service takes {size} bytes with its ConfigMaps; the limit is {MAX_SERVICE_BYTES}");
        problems.require(size <= MAX_SERVICE_BYTES, "spec", cause);
        problems
    }

    pub fn warnings(&self) -> Vec<String> {
        let FleetServiceSpec { placement, failover, rollout, ray_service, .. } = &self.spec;
        let without_effect = [
            ("placement.priority", placement.priority != 0),
            ("failover.appAfter", failover.app_after != Failover::default().app_after),
            ("rollout", *rollout != Rollout { strategy: rollout.strategy, ..Rollout::default() }),
        ];
        let mut warnings: Vec<String> = (without_effect.iter().filter(|(_, is_set)| *is_set))
            .map(|(field, _)| format!("{}: spec.{field} is stored, but has no effect in this version", self.key))
            .collect();
        let of_ray_service = ray_service.parse().map(|spec| spec.warnings(&self.annotations)).unwrap_or_default();
        warnings.extend(of_ray_service.into_iter().map(|warning| format!("{}: {warning}", self.key)));
        if placement.wanted_copies() == 1 {
            warnings.push(format!(
                "{} has no standby: if its member dies, it is down until a new copy has started. \
                 Set spec.placement.standby in a FleetService",
                self.key
            ));
        }
        warnings
    }
}

impl FleetServiceSpec {
    fn problems(&self, annotations: &Annotations) -> Problems {
        let mut problems = Problems::default();
        self.check_placement(&mut problems);
        self.check_health(&mut problems);
        self.check_config_maps(&mut problems);
        let member_after = self.failover.member_after;
        problems.require(member_after >= Period::seconds(1), "failover.memberAfter", "must be at least 1s");
        let hosts = &self.traffic.hosts;
        problems.require(hosts.len() <= MAX_HOSTS, "traffic.hosts", format_args!("takes at most {MAX_HOSTS} hosts"));
        for (index, host) in hosts.iter().enumerate() {
            problems.check(format!("traffic.hosts[{index}]"), names::dns_subdomain(host));
        }
        for (field, is_used) in [
            ("placement.capacity: Shared", self.placement.capacity == Capacity::Shared),
            ("placement.weights", !self.placement.weights.is_empty()),
            ("failover.failback: Manual", self.failover.failback == Failback::Manual),
            ("rollout.strategy: Relocate", self.rollout.strategy == Strategy::Relocate),
            ("overrides", !self.overrides.is_empty()),
        ] {
            let (field, value) = field.split_once(": ").unwrap_or((field, "this field"));
            problems.require(!is_used, field, format_args!("{value} {UNSUPPORTED}"));
        }
        if let Some(ray_service) = problems.keep("rayService", self.ray_service.parse()) {
            problems.nest("rayService", ray_service.problems(annotations));
            for (field, manager) in [
                ("rayService.managedBy", &ray_service.managed_by),
                ("rayService.rayClusterConfig.managedBy", &ray_service.ray_cluster_config.managed_by),
            ] {
                problems.require(!is_managed_elsewhere(manager.as_deref()), field, "would leave no member running it");
            }
        }
        problems
    }

    fn check_health(&self, problems: &mut Problems) {
        let health = &self.health;
        problems.require(health.failure_threshold >= 1, "health.failureThreshold", "must be at least 1");
        for (field, period, shortest) in [
            ("health.period", health.period, SHORTEST_PERIOD.into()),
            ("health.startupDeadline", health.startup_deadline, Period::seconds(1)),
            ("health.rotateAfter", health.rotate_after, Period::seconds(1)),
        ] {
            problems.require(period >= shortest, field, format_args!("must be at least {shortest}"));
        }
    }

    fn check_placement(&self, problems: &mut Problems) {
        let placement = &self.placement;
        problems.nest("placement.memberSelector", placement.member_selector.problems());
        problems.require(placement.active >= 1, "placement.active", "must be at least 1");
        let percent = placement.standby.capacity_percent;
        problems.require(percent <= 100, "placement.standby.capacityPercent", "must be from 0 to 100");
        if !placement.spread_by.is_empty() {
            problems.check("placement.spreadBy", names::label_key(&placement.spread_by));
        }
        for (index, member) in placement.prefer.iter().enumerate() {
            problems.check(format!("placement.prefer[{index}]"), names::dns_label(member));
        }
    }

    fn check_config_maps(&self, problems: &mut Problems) {
        let mut taken = BTreeSet::new();
        for (index, map) in self.config_maps.iter().enumerate() {
            let field = |name| format!("configMaps[{index}].{name}");
            problems.check(field("name"), names::dns_subdomain(&map.name));
            problems.require(taken.insert(&map.name), field("name"), format_args!("{:?} is used twice", map.name));
            for key in map.data.keys() {
                let is_file_name = (1..=253).contains(&key.len())
                    && key != "."
                    && !key.starts_with("..")
                    && key.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
                let cause = format_args!("the key {key:?} must be a file name of letters, digits, '-', '_' and '.'");
                problems.require(is_file_name, field("data"), cause);
            }
        }
    }
}
