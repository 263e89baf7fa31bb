//! What is published, and for how long a copy counts as in use.

use std::time::Duration;

use rayfleet_proto::ServiceRef;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::{
    PublishOptions,
    objects::{self, Kind, Object},
    publication::Publication,
    targets::Target,
};

const LINGER: Duration = Duration::from_secs(60);

fn build(hosts: usize, targets: &[(&str, u32, &str)]) -> Vec<Object> {
    let options = PublishOptions {
        publish_dns: true,
        dns_ttl: Duration::from_secs(30),
        publish_route: vec![json!({"namespace": "edge", "name": "public"})],
        publish_drain: Duration::ZERO,
    };
    let targets = targets.iter().map(|(member, weight, socket)| Target {
        member: (*member).to_owned(),
        weight: *weight,
        sockets: vec![socket.parse().unwrap()],
        is_tls: false,
        host: None,
    });
    let hosts: Vec<_> = (0..hosts).map(|index| format!("{index}.example.com")).collect();
    objects::build(
        &options,
        &ServiceRef::new("ml", "chat"),
        &hosts,
        &targets.collect::<Vec<_>>(),
    )
}

fn specs(objects: &[Object], kind: Kind) -> Vec<&Value> {
    objects
        .iter()
        .filter(|it| it.kind == kind)
        .map(|it| &it.fields["spec"])
        .collect()
}

#[test]
fn dns_and_the_route_lead_to_the_same_copies_of_three() {
    let all = build(
        17,
        &[
            ("north", 0, "10.0.0.3:80"),
            ("east", 90, "10.0.0.1:80"),
            ("west", 10, "[fd00::2]:80"),
        ],
    );
    let routes = specs(&all, Kind::HttpRoute);
    assert_eq!(
        routes
            .iter()
            .map(|it| it["hostnames"].as_array().unwrap().len())
            .collect::<Vec<_>>(),
        [16, 1]
    );
    let backends = routes[1]["rules"][0]["backendRefs"]
        .as_array()
        .unwrap()
        .iter()
        .map(|backend| {
            let slice = all
                .iter()
                .find(|it| it.labels["kubernetes.io/service-name"] == backend["name"])
                .unwrap();
            json!([backend["weight"], slice.fields["endpoints"][0]["addresses"][0]])
        });
    assert_eq!(
        Value::from_iter(backends),
        json!([[90, "10.0.0.1"], [10, "fd00::2"], [0, "10.0.0.3"]])
    );
    let records = specs(&all, Kind::DnsEndpoint)[0]["endpoints"]
        .as_array()
        .unwrap()
        .iter();
    let records = records
        .filter(|it| it["dnsName"] == "0.example.com")
        .map(|it| json!([it["recordType"], it["targets"]]));
    assert_eq!(
        Value::from_iter(records),
        json!([["A", ["10.0.0.1"]], ["AAAA", ["fd00::2"]]])
    );
}

#[test]
fn a_route_is_in_force_only_when_every_parent_has_accepted_its_present_spec() {
    let parent = |generation| {
        let conditions = ["Accepted", "ResolvedRefs"]
            .map(|kind| json!({"type": kind, "status": "True", "observedGeneration": generation}));
        json!({"conditions": conditions})
    };
    let route = |parents: Value| json!({"metadata": {"generation": 2}, "spec": {"parentRefs": [{}, {}]}, "status": {"parents": parents}});
    let cases = [
        json!([parent(2), parent(2)]),
        json!([parent(2), parent(1)]),
        json!([parent(2)]),
        Value::Null,
    ];
    assert_eq!(
        cases.map(|parents| Kind::HttpRoute.is_taken_up(&route(parents))),
        [true, false, false, false]
    );
}

#[test]
fn a_former_target_is_in_use_until_its_successor_has_been_in_force_for_long_enough() {
    let start = Instant::now();
    let mut publication = Publication::after_restart(["east".to_owned(), "west".to_owned()].into());
    let mut in_use = |is_taken_up, seconds| {
        let now = start + Duration::from_secs(seconds);
        publication.set(
            build(1, &[("west", 100, "10.0.0.2:80")]),
            ["west".to_owned()].into(),
            now,
        );
        publication
            .entries
            .iter_mut()
            .for_each(|entry| entry.record(true, is_taken_up, now));
        publication.forget_drained(LINGER, now);
        publication.members_in_use().cloned().collect::<Vec<_>>().join(" ")
    };
    let seen = [(false, 0), (false, 500), (true, 501), (true, 560), (true, 561)].map(|(is_up, at)| in_use(is_up, at));
    assert_eq!(seen, ["west east", "west east", "west east", "west east", "west"]);
}
