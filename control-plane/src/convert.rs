//! Conversions between the API's messages and the types that the rest of the program uses.

use std::collections::BTreeMap;

use rayfleet_planner::Time;
use rayfleet_proto::{Condition, ServiceRef, well_known::Timestamp};
use rayfleet_resources::{names::ObjectKey, quantity::Quantity, scheduling::Amounts};

pub fn timestamp(time: Time) -> Timestamp {
    Timestamp {
        seconds: (time.0 / 1000).cast_signed(),
        nanos: (time.0 % 1000) as i32 * 1_000_000,
    }
}

pub fn service_ref(key: &ObjectKey) -> Option<ServiceRef> {
    Some(ServiceRef::new(&key.namespace, &key.name))
}

pub fn service_key(service: Option<&ServiceRef>) -> Option<ObjectKey> {
    service.map(|service| ObjectKey::new(&service.namespace, &service.name))
}

/// A condition that has no transition time yet.
pub fn condition(kind: &str, holds: bool, reason: &str, message: impl Into<String>) -> Condition {
    Condition {
        r#type: kind.to_owned(),
        status: if holds { "True" } else { "False" }.to_owned(),
        reason: reason.to_owned(),
        message: message.into(),
        last_transition_time: None,
    }
}

/// Resources as Kubernetes writes them. An extended resource, such as a GPU, is shown even when there is none of it.
pub fn quantities(amounts: &Amounts) -> BTreeMap<String, String> {
    amounts
        .iter()
        .filter(|(name, amount)| *name != "pods" && (**amount > 0 || name.contains('/')))
        .map(|(name, amount)| (name.clone(), Quantity::from_millis(*amount).to_string()))
        .collect()
}
