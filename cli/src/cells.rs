//! Values as a table shows them. What is absent is empty.

use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use rayfleet_proto::{ServiceRef, well_known::Timestamp};

fn moment(at: Option<Timestamp>) -> Option<SystemTime> {
    UNIX_EPOCH.checked_add(Duration::from_secs(at?.seconds.try_into().ok()?))
}

pub fn time(at: Option<Timestamp>) -> String {
    moment(at).map(|at| humantime::format_rfc3339_seconds(at).to_string()).unwrap_or_default()
}

pub fn name(service: Option<ServiceRef>) -> String {
    service.map(|service| service.to_string()).unwrap_or_default()
}

pub fn age(since: Option<Timestamp>) -> String {
    let Some(since) = moment(since) else { return String::new() };
    let seconds = SystemTime::now().duration_since(since).unwrap_or_default().as_secs();
    let (length, unit) = [(86_400, 'd'), (3600, 'h'), (60, 'm')]
        .into_iter()
        .find(|(length, _)| seconds >= 2 * length)
        .unwrap_or((1, 's'));
    format!("{}{unit}", seconds / length)
}

pub fn pairs(all: &BTreeMap<String, String>) -> String {
    all.iter().map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>().join(",")
}

pub fn amounts(amounts: &BTreeMap<String, String>) -> String {
    let mut amounts = amounts.clone();
    amounts.retain(|name, _| !name.starts_with("hugepages-") && name != "ephemeral-storage");
    pairs(&amounts)
}
