use std::sync::Arc;

use rayfleet_resources::names::ObjectKey;
use serde_json::{Value, json};

use super::{Fleet, apply, manifest};
use crate::{
    core::{Command, Config, Preconditions},
    error::Error,
    tenants::{Amount, Tenants},
};

impl Fleet {
    fn restarted_with(self, tenants: &str) -> Self {
        let tenants = Arc::new(Tenants::parse(tenants).unwrap());
        let config = Config {
            tenants,
            hosted_in: None,
        };
        Self::load_with(self.store, config, self.now)
    }

    /// `service` is `NAMESPACE/NAME`.
    fn apply_spec(&mut self, service: &str, spec: Value) -> Result<(), Error> {
        let (namespace, name) = service.split_once('/').unwrap();
        let mut manifest = manifest(name, spec);
        manifest["metadata"]["namespace"] = namespace.into();
        self.command(apply(manifest)).map(drop)
    }

    fn claim(&mut self, service: &str, host: &str) -> Result<(), String> {
        let claimed = self.apply_spec(service, json!({"traffic": {"hosts": [host]}}));
        claimed.map_err(|error| error.to_string())
    }

    fn delete(&mut self, namespace: &str, name: &str) {
        let delete = Command::Delete {
            service: ObjectKey::new(namespace, name),
            preconditions: Preconditions::default(),
            orphan: false,
        };
        self.connect_gateway(Default::default()).unwrap();
        self.command(delete).unwrap();
        self.wait(2, &[]);
    }
}

fn with_file(fill: &str) -> Value {
    json!({"configMaps": [{"name": "code", "data": {"file": fill.repeat(10_000)}}]})
}

#[test]
fn a_service_gets_its_own_host_whoever_has_declared_it() {
    let mut fleet = Fleet::with_members(&[]);
    fleet.claim("dev/early", "chat.prod").unwrap();
    fleet.apply_spec("prod/chat", json!({})).unwrap();
    assert_eq!(fleet.routes[&ObjectKey::new("prod", "chat")].hosts, ["chat.prod"]);
    let changed = json!({"traffic": {"hosts": ["chat.prod"], "hold": "1s"}});
    fleet.apply_spec("dev/early", changed).unwrap();
}

#[test]
fn the_hosts_of_a_namespace_in_use_are_kept_for_it_and_a_refusal_tells_nothing_of_its_services() {
    let mut fleet = Fleet::with_members(&[]).restarted_with("namespaces: {next: {}}");
    fleet.claim("prod/payroll", "api.example.com").unwrap();
    for (host, cause) in [
        ("payroll.prod", "is kept for the services of the namespace prod"),
        ("absent.prod", "is kept for the services of the namespace prod"),
        ("absent.next", "is kept for the services of the namespace next"),
        ("api.example.com", "already belongs to a service in another namespace"),
    ] {
        let expected = format!("dev/mine: spec.traffic.hosts: {host} {cause}");
        assert_eq!(fleet.claim("dev/mine", host), Err(expected));
    }
    fleet.claim("dev/mine", "example.com").unwrap();
    fleet.claim("prod/renamed", "former.prod").unwrap();
    let refusal = fleet.claim("prod/other", "api.example.com").unwrap_err();
    assert!(refusal.ends_with("already belongs to prod/payroll"), "{refusal}");
}

#[test]
fn a_tied_host_is_only_for_its_namespace() {
    let mut fleet = Fleet::with_members(&[]).restarted_with("namespaces: {ml: {hosts: ['*.ml.example.com']}}");
    let refusal = fleet.claim("dev/mine", "chat.ml.example.com").unwrap_err();
    assert!(refusal.ends_with("is tied to another namespace"), "{refusal}");
    fleet.claim("ml/chat", "chat.ml.example.com").unwrap();
}

#[test]
fn a_wildcard_neither_covers_nor_loses_another_namespaces_host() {
    let tenants = "namespaces: {ml: {hosts: [chat.tied.com]}}";
    let mut fleet = Fleet::with_members(&[]).restarted_with(tenants);
    fleet.claim("ml/chat", "a.chat.example.com").unwrap();
    fleet.claim("ml/rest", "*.example.com").unwrap();
    fleet.claim("ml/more", "more.example.com").unwrap();
    fleet.claim("ml/other", "api.other.com").unwrap();
    for (host, cause) in [
        ("*.tied.com", "covers a host that is tied to another namespace"),
        ("*.other.com", "covers a host of a service in another namespace"),
        (
            "new.example.com",
            "is under a wildcard of a service in another namespace",
        ),
        (
            "*.new.example.com",
            "is under a wildcard of a service in another namespace",
        ),
    ] {
        let refusal = fleet.claim("dev/mine", host).unwrap_err();
        assert!(refusal.contains(cause), "{refusal}");
    }
    fleet.claim("dev/mine", "*.another.com").unwrap();
}

#[test]
fn services_share_a_host_only_within_a_namespace_and_with_models_of_their_own() {
    let spec = |models: &[&str]| json!({"traffic": {"hosts": ["llm.example.com"], "openAI": {"models": models}}});
    let mut fleet = Fleet::with_members(&[]);
    fleet.apply_spec("ml/small", spec(&["small"])).unwrap();
    fleet.apply_spec("ml/large", spec(&["large"])).unwrap();
    let mut fleet = fleet.restarted_with("");
    for (service, models, cause) in [
        (
            "dev/tiny",
            &["tiny"][..],
            "already belongs to a service in another namespace",
        ),
        (
            "ml/tiny",
            &["tiny", "small"],
            "already has the model \"small\", in ml/small",
        ),
        ("ml/small", &[], "both need traffic.openAI.models"),
    ] {
        let refusal = fleet.apply_spec(service, spec(models)).unwrap_err().to_string();
        assert!(refusal.ends_with(cause), "{refusal}");
    }
    fleet.delete("ml", "small");
    fleet.apply_spec("ml/large", spec(&["large", "small"])).unwrap();
    assert_eq!(
        fleet.routes[&ObjectKey::new("ml", "large")].models(),
        ["large", "small"]
    );
}

#[test]
fn a_namespace_at_its_quota_can_change_and_delete_but_not_grow_and_others_go_on() {
    let mut fleet = Fleet::with_members(&[]);
    for service in ["dev/a", "dev/b", "dev/c"] {
        fleet.apply_spec(service, json!({})).unwrap();
    }
    let mut fleet = fleet.restarted_with("quota: {services: 2}");
    let stored = fleet.store.clone();
    let refusal = fleet.apply_spec("dev/d", json!({})).unwrap_err();
    assert!(
        matches!(&refusal, Error::LimitReached(cause) if cause.contains("4 services, and its quota is 2")),
        "{refusal}"
    );
    assert_eq!(fleet.store, stored);
    fleet.apply_spec("dev/a", with_file("x")).unwrap();
    fleet.apply_spec("prod/d", json!({})).unwrap();
    fleet.delete("dev", "a");
    fleet.delete("dev", "b");
    fleet.apply_spec("dev/d", json!({})).unwrap();
}

#[test]
fn old_revisions_count_towards_storage_until_they_are_gone() {
    let mut fleet = Fleet::with_members(&[]).restarted_with("quota: {storage: 45k}");
    for fill in ["a", "b", "c"] {
        fleet.apply_spec("dev/chat", with_file(fill)).unwrap();
    }
    let refusal = fleet.apply_spec("dev/chat", with_file("d")).unwrap_err();
    assert!(refusal.to_string().contains("bytes in the store"), "{refusal}");

    let counted = fleet.state.data().usage.amount("dev");
    let mut fleet = fleet.restarted_with("");
    assert_eq!(fleet.state.data().usage.amount("dev"), counted);
    fleet.delete("dev", "chat");
    assert_eq!(fleet.state.data().usage.amount("dev"), Amount::default());
}

#[test]
fn all_namespaces_together_stop_short_of_a_full_store_and_can_still_delete() {
    let mut fleet = Fleet::with_members(&[]).restarted_with("totalStorage: 50k");
    fleet.apply_spec("a/chat", with_file("a")).unwrap();
    fleet.apply_spec("b/chat", with_file("b")).unwrap();
    let refusal = fleet.apply_spec("c/chat", with_file("c")).unwrap_err();
    assert!(refusal.to_string().contains("totalStorage"), "{refusal}");
    fleet.delete("a", "chat");
    fleet.apply_spec("c/chat", with_file("c")).unwrap();
}
