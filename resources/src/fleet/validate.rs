//! Validation of a `FleetService`: its errors and its warnings.

use serde_json::Value;
use std::collections::BTreeSet;

use super::{Companion, CompanionKind, FleetService, FleetServiceSpec, JsonText, MAX_SPEC_DEPTH, Period};
use crate::{
    Problems, names,
    ray::{
        RayServiceSpec,
        annotations::Annotations,
        healing::{Healing, SHORTEST_PERIOD},
    },
    yaml,
};

/// A service is one record in the store, and etcd's requests hold 1.5 MiB.
const MAX_SERVICE_BYTES: usize = 512 << 10;
const MAX_COMPANIONS: usize = 64;
/// Weights are whole percentages.
const MAX_COPIES: usize = 100;
const MAX_PREFERRED: usize = 256;
const MAX_HOSTS: usize = 64;
const MAX_MODELS: usize = 256;
const MAX_MODEL_BYTES: usize = 256;
const MAX_OVERRIDES: usize = 64;
const MAX_PATCH_OPERATIONS: usize = 64;

impl FleetService {
    /// Validates the service. Field paths are those of a `FleetService` manifest.
    pub fn problems(&self) -> Problems {
        let mut problems = Problems::default();
        problems.check(
            "metadata.name",
            names::service_name(&self.key.name, RayServiceSpec::LONGEST_NAME),
        );
        problems.check("metadata.namespace", names::dns_label(&self.key.namespace));
        names::check_labels(&mut problems, "metadata.labels", &self.labels);
        names::check_annotations(&mut problems, "metadata.annotations", &self.annotations);
        problems.nest("", Healing::read(&self.annotations).1);
        let size = serde_json::to_vec(&(&self.labels, &self.annotations, &self.spec)).map_or(0, |json| json.len());
        let cause = format_args!(
            "the service takes {size} bytes with its ConfigMaps and companions; the limit is {MAX_SERVICE_BYTES}"
        );
        if size > MAX_SERVICE_BYTES {
            problems.add("spec", cause);
            return problems;
        }
        problems.nest("spec", self.spec.problems(&self.annotations));
        self.check_companions(&mut problems);
        problems
    }

    fn check_companions(&self, problems: &mut Problems) {
        let companions = &self.spec.companions;
        if companions.len() > MAX_COMPANIONS {
            return problems.add(
                "spec.companions",
                format_args!("takes at most {MAX_COMPANIONS} objects"),
            );
        }
        let own_services = ["head", "serve"].map(|part| format!("{}-{part}-svc", self.key.name));
        let mut taken = BTreeSet::new();
        for (index, object) in companions.iter().map(JsonText::tree).enumerate() {
            let field = format!("spec.companions[{index}]");
            problems.require(
                yaml::depth(&object) + 2 <= MAX_SPEC_DEPTH,
                &field,
                "is nested too deeply",
            );
            match Companion::parse(object) {
                Ok(Companion { id, .. }) if id.kind == CompanionKind::Service && own_services.contains(&id.name) => {
                    problems.add(field, format_args!("{id} is one that the RayService makes itself"));
                }
                Ok(Companion { id, .. }) => {
                    problems.require(taken.insert(id.clone()), field, format_args!("{id} is there twice"));
                }
                Err(found) => problems.nest(&field, found),
            }
        }
    }

    pub fn warnings(&self) -> Vec<String> {
        let FleetServiceSpec {
            placement, ray_service, ..
        } = &self.spec;
        let tree = ray_service.tree();
        let mut of_ray_service = crate::parse::<RayServiceSpec>(&tree)
            .map(|spec| spec.warnings(&self.annotations))
            .unwrap_or_default();
        of_ray_service.extend(ways_past_gateways(&tree).map(|field| {
            format!("{field} exposes each copy outside its member, with no gateway and no key in between. Remove it")
        }));
        let mut warnings: Vec<_> = of_ray_service
            .iter()
            .map(|warning| format!("{}: {warning}", self.key))
            .collect();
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

/// The fields that do so, as a manifest for KubeRay alone often has them.
fn ways_past_gateways(ray_service: &Value) -> impl Iterator<Item = &'static str> {
    let fields = [
        "serveService.spec.type",
        "rayClusterConfig.headGroupSpec.serviceType",
        "rayClusterConfig.headGroupSpec.headService.spec.type",
        "rayClusterConfig.headGroupSpec.enableIngress",
    ];
    fields.into_iter().filter(move |field| {
        let value = field.split('.').fold(ray_service, |value, name| &value[name]);
        *value == true || matches!(value.as_str(), Some("LoadBalancer" | "NodePort"))
    })
}

impl FleetServiceSpec {
    fn problems(&self, annotations: &Annotations) -> Problems {
        let mut problems = Problems::default();
        self.check_placement(&mut problems);
        self.check_health(&mut problems);
        self.check_config_maps(&mut problems);
        let member_after = self.failover.member_after;
        problems.require(
            member_after >= Period::seconds(1),
            "failover.memberAfter",
            "must be at least 1s",
        );
        self.check_traffic(&mut problems);
        self.check_affinity(&mut problems);
        self.check_open_ai(&mut problems);
        let steps = &self.rollout.steps;
        let are_steps = steps.is_sorted_by(|a, b| a < b) && steps.iter().all(|step| (1..=100).contains(step));
        problems.require(
            are_steps && !steps.is_empty(),
            "rollout.steps",
            "must be rising percentages, from 1 to 100",
        );
        problems.require(
            (1..=100).contains(&self.rollout.max_surge_percent),
            "rollout.maxSurgePercent",
            "must be from 1 to 100",
        );
        problems.require(
            self.drill
                .as_ref()
                .is_none_or(|drill| drill.every >= Period::seconds(60)),
            "drill.every",
            "must be at least 1m",
        );
        match self.revision().variant(&[], annotations) {
            Ok(_) => self.check_overrides(&mut problems, annotations),
            Err(found) => problems.nest("", found),
        }
        problems
    }

    /// Checks that each override is valid alone, or else after those before it. Which overrides apply together depends
    /// on a member's labels, so the control plane checks again for each member.
    fn check_overrides(&self, problems: &mut Problems, annotations: &Annotations) {
        if self.overrides.len() > MAX_OVERRIDES || self.overrides.iter().any(|it| it.patch.len() > MAX_PATCH_OPERATIONS)
        {
            let cause =
                format_args!("takes at most {MAX_OVERRIDES} patches, of {MAX_PATCH_OPERATIONS} operations each");
            return problems.add("overrides", cause);
        }
        let revision = self.revision();
        for (index, entry) in self.overrides.iter().enumerate() {
            problems.nest(
                &format!("overrides[{index}].memberSelector"),
                entry.member_selector.problems(),
            );
            if let Err(alone) = revision.variant(&[index], annotations)
                && revision.variant(&(0..=index).collect::<Vec<_>>(), annotations).is_err()
            {
                return problems.nest("", alone);
            }
        }
    }

    fn check_traffic(&self, problems: &mut Problems) {
        problems.require(
            self.traffic.response_timeout.is_none_or(|timeout| timeout.millis() > 0),
            "traffic.responseTimeout",
            "must be at least 1ms; leave it out for no limit",
        );
        let hosts = &self.traffic.hosts;
        problems.require(
            hosts.len() <= MAX_HOSTS,
            "traffic.hosts",
            format_args!("takes at most {MAX_HOSTS} hosts"),
        );
        for (index, host) in hosts.iter().enumerate() {
            let field = format!("traffic.hosts[{index}]");
            let domain = host.strip_prefix("*.");
            problems.check(&field, names::dns_subdomain(domain.unwrap_or(host)));
            // A shorter one would cover the hosts NAME.NAMESPACE.
            problems.require(
                domain.is_none_or(|domain| domain.contains('.')),
                &field,
                "a wildcard needs a domain of two labels or more, as in *.example.com",
            );
        }
    }

    fn check_affinity(&self, problems: &mut Problems) {
        let Some(affinity) = &self.traffic.affinity else { return };
        problems.require(
            affinity.header.is_some() || affinity.prompt_prefix,
            "traffic.affinity",
            "needs `header`, or `promptPrefix: true`",
        );
        problems.require(
            !affinity.prompt_prefix || self.open_ai().is_some(),
            "traffic.affinity.promptPrefix",
            "needs traffic.openAI, since the prompt is read from OpenAI's requests",
        );
        if let Some(header) = &affinity.header {
            let is_name = (1..=128).contains(&header.len())
                && header.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
            problems.require(is_name, "traffic.affinity.header", "must be the name of a header");
        }
    }

    fn check_open_ai(&self, problems: &mut Problems) {
        let Some(settings) = &self.traffic.open_ai else { return };
        problems.require(
            settings.stream_idle_timeout >= Period::seconds(1),
            "traffic.openAI.streamIdleTimeout",
            "must be at least 1s",
        );
        problems.require(
            settings.models.len() <= MAX_MODELS,
            "traffic.openAI.models",
            format_args!("takes at most {MAX_MODELS} models"),
        );
        for (index, model) in settings.models.iter().enumerate() {
            problems.require(
                (1..=MAX_MODEL_BYTES).contains(&model.len()),
                format!("traffic.openAI.models[{index}]"),
                format_args!("must have from 1 to {MAX_MODEL_BYTES} bytes"),
            );
        }
    }

    fn check_health(&self, problems: &mut Problems) {
        let health = &self.health;
        problems.require(
            health.failure_threshold >= 1,
            "health.failureThreshold",
            "must be at least 1",
        );
        for (field, period, shortest) in [
            ("health.period", health.period, SHORTEST_PERIOD.into()),
            ("health.startupDeadline", health.startup_deadline, Period::seconds(1)),
            ("health.rotateAfter", health.rotate_after, Period::seconds(1)),
        ] {
            problems.require(period >= shortest, field, format_args!("must be at least {shortest}"));
        }
        if let Some(probe) = &health.probe {
            problems.nest("health.probe", probe.problems());
        }
    }

    fn check_placement(&self, problems: &mut Problems) {
        let placement = &self.placement;
        problems.nest("placement.memberSelector", placement.member_selector.problems());
        problems.require(placement.active >= 1, "placement.active", "must be at least 1");
        problems.require(
            placement.wanted_copies() + usize::from(placement.overflow.max_copies) <= MAX_COPIES,
            "placement",
            format_args!("active, standby.count and overflow.maxCopies come to more than {MAX_COPIES} copies"),
        );
        problems.require(
            placement.prefer.len() <= MAX_PREFERRED,
            "placement.prefer",
            format_args!("takes at most {MAX_PREFERRED} members"),
        );
        let percent = placement.standby.capacity_percent;
        problems.require(
            percent <= 100,
            "placement.standby.capacityPercent",
            "must be from 0 to 100",
        );
        let overflow = &placement.overflow;
        problems.require(
            overflow.calm >= overflow.after,
            "placement.overflow.calm",
            "must be at least as long as `after`",
        );
        if !placement.spread_by.is_empty() {
            problems.check("placement.spreadBy", names::label_key(&placement.spread_by));
        }
        for member in placement.weights.keys() {
            problems.check("placement.weights", names::dns_label(member));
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
            problems.require(
                taken.insert(&map.name),
                field("name"),
                format_args!("{:?} is used twice", map.name),
            );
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
