//! The part of the Kubernetes scheduler's rules that decides whether a pod can fit on a node.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::quantity::{Quantity, is_gpu};

/// Thousandths of each resource, by name.
pub type Amounts = BTreeMap<String, u64>;
type Labels = BTreeMap<String, String>;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Node {
    pub labels: Labels,
    pub taints: Vec<Taint>,
    pub free: Amounts,
    /// The node is one that a declared pool could add. It may have labels and resources that the pool does not name.
    pub is_declared: bool,
}

impl Node {
    /// Whether the node is taken to have enough of a resource that it does not list. A pool that names any resource
    /// must name its GPUs.
    pub fn is_assumed_to_have(&self, resource: &str) -> bool {
        self.is_declared && !(is_gpu(resource) && self.free.keys().any(|name| name != "pods"))
    }

    fn may_get_label(&self, key: &str) -> bool {
        self.is_declared && !self.labels.contains_key(key)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Taint {
    pub key: String,
    #[serde(default)]
    pub value: String,
    pub effect: String,
}

/// What a pod requires of its node, apart from resources.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Constraints {
    node_selector: Labels,
    /// The terms of the required node affinity. If there are any, a node must meet all the requirements of one term.
    terms: Vec<Vec<Requirement>>,
    tolerations: Vec<Toleration>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
struct Requirement {
    key: String,
    operator: String,
    values: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
struct Toleration {
    key: String,
    operator: String,
    value: String,
    effect: String,
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn parse_or_default<T: Default + serde::de::DeserializeOwned>(value: &Value) -> T {
    T::deserialize(value).unwrap_or_default()
}

impl Constraints {
    /// Reads the constraints from a pod's spec.
    pub fn of(spec: &Value) -> Self {
        let required = &spec["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"];
        Self {
            node_selector: parse_or_default(&spec["nodeSelector"]),
            terms: items(&required["nodeSelectorTerms"])
                .map(|term| parse_or_default(&term["matchExpressions"]))
                .collect(),
            tolerations: parse_or_default(&spec["tolerations"]),
        }
    }

    pub fn admit(&self, node: &Node, requests: &Amounts) -> bool {
        let is_tolerated = |taint: &Taint| {
            // The ExtendedResourceToleration admission plug-in makes a pod tolerate the taint of each extended resource
            // that it requests.
            taint.effect == "PreferNoSchedule"
                || (taint.effect == "NoSchedule" && requests.contains_key(&taint.key))
                || self.tolerations.iter().any(|toleration| toleration.tolerates(taint))
        };
        let is_met = |term: &Vec<Requirement>| {
            term.iter()
                .all(|it| it.is_met(&node.labels) || node.may_get_label(&it.key))
        };
        self.node_selector
            .iter()
            .all(|(key, value)| node.labels.get(key) == Some(value) || node.may_get_label(key))
            && (self.terms.is_empty() || self.terms.iter().any(is_met))
            && node.taints.iter().all(is_tolerated)
    }
}

impl Toleration {
    fn tolerates(&self, taint: &Taint) -> bool {
        (self.effect.is_empty() || self.effect == taint.effect)
            && (self.key.is_empty() || self.key == taint.key)
            && (self.operator == "Exists" || self.value == taint.value)
    }
}

impl Requirement {
    fn is_met(&self, labels: &Labels) -> bool {
        let value = labels.get(&self.key);
        let number = |text: Option<&String>| text?.parse::<i64>().ok();
        let order = number(value)
            .zip(number(self.values.first()))
            .map(|(label, bound)| label.cmp(&bound));
        match self.operator.as_str() {
            "In" => value.is_some_and(|value| self.values.contains(value)),
            "NotIn" => value.is_none_or(|value| !self.values.contains(value)),
            "Exists" => value.is_some(),
            "DoesNotExist" => value.is_none(),
            "Gt" => order.is_some_and(|order| order.is_gt()),
            "Lt" => order.is_some_and(|order| order.is_lt()),
            _ => false,
        }
    }
}

/// Reads a map of quantities, and skips the values that are not quantities.
pub fn amounts(map: &Value) -> Amounts {
    let entries = map.as_object().into_iter().flatten();
    entries
        .filter_map(|(name, amount)| Some((name.clone(), Quantity::deserialize(amount).ok()?.millis())))
        .collect()
}

pub fn combine(total: &mut Amounts, more: &Amounts, by: fn(u64, u64) -> u64) {
    for (name, amount) in more {
        let so_far = total.entry(name.clone()).or_default();
        *so_far = by(*so_far, *amount);
    }
}

pub fn times(each: &Amounts, count: u64) -> Amounts {
    let all = each
        .iter()
        .map(|(name, amount)| (name.clone(), amount.saturating_mul(count)));
    all.collect()
}

/// The effective resource requests of a pod with this spec, including one of the node's `pods`.
pub fn pod_requests(spec: &Value) -> Amounts {
    let requests_of = |container: &Value| {
        let mut requests = amounts(&container["resources"]["limits"]);
        requests.extend(amounts(&container["resources"]["requests"]));
        requests
    };
    let mut running = Amounts::new();
    let mut peak = Amounts::new();
    for init in items(&spec["initContainers"]) {
        let mut during_init = running.clone();
        combine(&mut during_init, &requests_of(init), u64::saturating_add);
        combine(&mut peak, &during_init, u64::max);
        if init["restartPolicy"] == "Always" {
            running = during_init;
        }
    }
    items(&spec["containers"])
        .for_each(|container| combine(&mut running, &requests_of(container), u64::saturating_add));
    combine(&mut running, &peak, u64::max);
    running.extend(amounts(&spec["resources"]["requests"]));
    combine(&mut running, &amounts(&spec["overhead"]), u64::saturating_add);
    running.retain(|_, amount| *amount > 0);
    running.insert("pods".to_owned(), 1000);
    running
}

/// The names of the ResourceClaimTemplates in a pod's spec.
pub fn claim_templates(spec: &Value) -> Vec<String> {
    items(&spec["resourceClaims"])
        .filter_map(|claim| Some(claim["resourceClaimTemplateName"].as_str()?.to_owned()))
        .collect()
}

/// How many GPUs and MIG slices these amounts have.
pub fn gpus(amounts: &Amounts) -> u32 {
    let of_gpus = amounts.iter().filter(|(resource, _)| is_gpu(resource));
    let count = of_gpus.fold(0, |sum, (_, millis)| (millis / 1000).saturating_add(sum));
    count.try_into().unwrap_or(u32::MAX)
}

/// Formats amounts as in `cpu=4 memory=16Gi`.
pub fn describe(amounts: &Amounts) -> String {
    let shown = amounts.iter().filter(|(name, amount)| *name != "pods" && **amount > 0);
    shown
        .map(|(name, amount)| format!("{name}={}", Quantity::from_millis(*amount)))
        .collect::<Vec<_>>()
        .join(" ")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_pod_takes_the_most_that_it_needs_at_any_time() {
        let container = |resources| json!({"resources": resources});
        let spec = json!({
            "initContainers": [
                {"restartPolicy": "Always", "resources": {"requests": {"cpu": "100m"}}},
                container(json!({"requests": {"cpu": 1, "memory": "8Gi"}})),
            ],
            "containers": [container(json!({"requests": {"cpu": 2}, "limits": {"cpu": 9, "memory": "1Gi", "a/gpu": 1}}))],
        });
        assert_eq!(describe(&pod_requests(&spec)), "a/gpu=1 cpu=2100m memory=8Gi");
    }

    #[test]
    fn a_node_must_match_the_selector_and_affinity_and_have_no_other_taint() {
        let taints = vec![Taint {
            key: "pool".into(),
            value: "gpu".into(),
            effect: "NoSchedule".into(),
        }];
        let node = Node {
            labels: parse_or_default(&json!({"zone": "a", "size": "80"})),
            taints,
            ..Node::default()
        };
        let affinity = |terms: Value| {
            let required = json!({"nodeSelectorTerms": terms});
            json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}})
        };
        let term =
            |key, operator, value| json!({"matchExpressions": [{"key": key, "operator": operator, "values": [value]}]});
        let all = json!([{"operator": "Exists"}]);
        for (spec, expected) in [
            (json!({}), false),
            (json!({"tolerations": [{"key": "pool", "value": "cpu"}]}), false),
            (
                json!({"tolerations": [{"key": "pool", "value": "gpu"}], "nodeSelector": {"zone": "a"}}),
                true,
            ),
            (json!({"tolerations": all, "nodeSelector": {"zone": "b"}}), false),
            (
                json!({"tolerations": all, "affinity": affinity(json!([term("zone", "NotIn", "a")]))}),
                false,
            ),
            (
                json!({"tolerations": all, "affinity": affinity(json!([term("zone", "In", "b"), term("size", "Gt", "40")]))}),
                true,
            ),
        ] {
            assert_eq!(Constraints::of(&spec).admit(&node, &Amounts::new()), expected, "{spec}");
        }
    }
}
