//! What agents are told about a service.

use std::{collections::BTreeMap, sync::Arc};

use rayfleet_planner::PlannedCopy;
use rayfleet_proto::{self as proto, instruction::Action};
use rayfleet_resources::{fleet::JsonText, names::ObjectKey, ray::Dependency};

use super::{service::Service, service_ref};
use crate::store::records::{RevisionRecord, ServiceRecord};

/// An instruction that shares its large parts with the service, until it is sent.
#[derive(PartialEq)]
pub struct Order {
    task: Option<Task>,
    checks: Vec<Dependency>,
}

#[derive(PartialEq)]
enum Task {
    Run { settings: Box<proto::Assignment>, ray_service: JsonText, revision: Arc<RevisionRecord> },
    Remove { orphan: bool },
}

impl Order {
    /// Without an order, it ends the checks of an earlier one.
    pub fn instruction(order: Option<&Self>, key: &ObjectKey, traceparent: &str) -> proto::Instruction {
        let action = order.and_then(|order| order.task.as_ref()).map(|task| match task {
            &Task::Remove { orphan } => Action::Remove(proto::Removal { orphan }),
            Task::Run { settings, ray_service, revision } => {
                let config_maps = revision.contents.config_maps.iter().cloned();
                Action::Run(proto::Assignment {
                    ray_service: ray_service.to_string(),
                    config_maps: config_maps.map(|map| proto::ConfigMap { name: map.name, data: map.data }).collect(),
                    ..*settings.clone()
                })
            }
        });
        let checks = order.into_iter().flat_map(|order| order.checks.clone());
        let checks = checks.map(|Dependency { kind, name }| proto::Dependency { kind, name }).collect();
        proto::Instruction { service: service_ref(key), action, checks, traceparent: traceparent.to_owned() }
    }
}

impl Service {
    /// Nothing if the member has no part in the service.
    pub fn order(&self, member: &str, labels: &BTreeMap<String, String>) -> Option<Order> {
        let task = self.plan.copies.get(member).and_then(|copy| self.task(copy, labels));
        let checks = self.checks.get(member).cloned().unwrap_or_default();
        (task.is_some() || !checks.is_empty()).then_some(Order { task, checks })
    }

    fn task(&self, copy: &PlannedCopy, member_labels: &BTreeMap<String, String>) -> Option<Task> {
        let ServiceRecord { labels, annotations, spec, adopt, orphan, .. } = &*self.record;
        if copy.removing {
            return Some(Task::Remove { orphan: *orphan });
        }
        let settings = proto::Assignment {
            revision: copy.revision,
            capacity_percent: copy.capacity_percent,
            labels: labels.clone(),
            annotations: spec.copy_annotations(annotations),
            adopt: *adopt,
            rebuild: copy.rebuild,
            known_wakes: copy.wakes,
            role: self.plan.advertised_role(copy).as_str().to_owned(),
            ..proto::Assignment::default()
        };
        Some(Task::Run {
            settings: settings.into(),
            ray_service: self.catalog.ray_service(copy.revision, member_labels)?,
            revision: self.catalog.revisions().get(&copy.revision)?.clone(),
        })
    }
}
