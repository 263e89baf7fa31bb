//! The names that an assignment's ConfigMaps get in the member.
//!
//! A ConfigMap that the spec refers to is versioned: it is named by its contents, so a running RayCluster never sees
//! those of another revision.

use std::collections::{BTreeMap, BTreeSet};

use kube::ResourceExt;
use rayfleet_proto::ConfigMap;
use rayfleet_resources::{
    digest,
    manifest::references,
    names,
    ray::{RayClusterSpec, RayService},
};
use serde_json::{Value, json};

/// An annotation of the head's template, with the digest of the ConfigMaps that keep their own names. Ray may have read
/// their old contents already, so new ones need a new RayCluster.
const UNVERSIONED: &str = "rayfleet.dev/config-maps";
/// The digest of the ConfigMaps that a RayService had when it was adopted. Its RayCluster runs those under their own
/// names.
pub const ADOPTED: &str = "rayfleet.dev/adopted-config-maps";
/// The versioned ConfigMaps that have been written for a RayService, and not yet deleted.
pub const VERSIONED: &str = "rayfleet.dev/versioned-config-maps";

const MAX_NAME_LENGTH: usize = 253;
const SUFFIX_LENGTH: usize = 10;

pub struct DeliveredMap<'a> {
    pub name: String,
    pub source: &'a ConfigMap,
}

impl DeliveredMap<'_> {
    pub fn is_versioned(&self) -> bool {
        self.name != self.source.name
    }
}

pub struct Delivery<'a> {
    pub maps: Vec<DeliveredMap<'a>>,
    /// The value of [`ADOPTED`].
    pub adopted: Option<String>,
}

impl<'a> Delivery<'a> {
    /// `in_member` has the specs of the existing RayService and of its RayClusters. If one of them runs these contents
    /// under their own names, those are kept, since new names would restart its pods.
    pub fn of<'s>(
        service_name: &str,
        spec: &Value,
        sources: &'a [ConfigMap],
        mut in_member: impl Iterator<Item = &'s RayClusterSpec>,
        adopted: Option<String>,
    ) -> Self {
        let contents = Some(contents_digest(sources));
        let keeps_names = adopted == contents || in_member.any(|spec| unversioned_digest(spec) == contents);
        let referenced = references::config_maps(spec);
        let deliver = |source: &'a ConfigMap| {
            let name = if keeps_names || !referenced.contains(&source.name) {
                source.name.clone()
            } else {
                versioned_name(service_name, source)
            };
            DeliveredMap { name, source }
        };
        Self {
            maps: sources.iter().map(deliver).collect(),
            adopted,
        }
    }

    /// Makes a RayService's spec use the ConfigMaps.
    pub fn attach_to(&self, spec: &mut Value) {
        let names = self.maps.iter().map(|map| (map.source.name.clone(), map.name.clone()));
        references::rename_config_maps(spec, &names.collect::<BTreeMap<_, _>>());

        let unversioned: Vec<_> = self.maps.iter().filter(|map| !map.is_versioned()).collect();
        let contents = contents_digest(unversioned.iter().map(|map| map.source));
        if !unversioned.is_empty() && self.adopted.as_ref() != Some(&contents) {
            spec["rayClusterConfig"]["headGroupSpec"]["template"]["metadata"]["annotations"][UNVERSIONED] =
                contents.into();
        }
    }

    pub fn versioned_names(&self) -> impl Iterator<Item = String> {
        let versioned = self.maps.iter().filter(|map| map.is_versioned());
        versioned.map(|map| map.name.clone())
    }
}

pub fn contents_digest<'a>(maps: impl IntoIterator<Item = &'a ConfigMap>) -> String {
    let contents: Vec<_> = maps.into_iter().map(|map| (&map.name, &map.data)).collect();
    digest(&json!(contents))
}

pub fn unversioned_digest(spec: &RayClusterSpec) -> Option<String> {
    let annotations = &spec.head_group_spec.node.template.json["metadata"]["annotations"];
    annotations[UNVERSIONED].as_str().map(str::to_owned)
}

/// The names in [`VERSIONED`].
pub fn recorded_names(service: &RayService) -> BTreeSet<String> {
    let names = service.annotations().get(VERSIONED).into_iter();
    names.flat_map(|it| it.split_whitespace()).map(str::to_owned).collect()
}

/// The service is part of the digest, so no two services share one, and each can delete its own.
fn versioned_name(service_name: &str, map: &ConfigMap) -> String {
    let suffix = digest(&json!([service_name, map.name, map.data]));
    names::fit(&map.name, &format!("-{suffix:.SUFFIX_LENGTH$}"), MAX_NAME_LENGTH)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn map(name: &str, code: &str) -> ConfigMap {
        ConfigMap {
            name: name.to_owned(),
            data: [("app.py".to_owned(), code.to_owned())].into(),
        }
    }

    fn spec() -> Value {
        let container = json!({"name": "ray", "envFrom": [{"configMapRef": {"name": "the-members-own"}}]});
        let pod = json!({"containers": [container], "volumes": [{"name": "code", "configMap": {"name": "code"}}]});
        json!({"rayClusterConfig": {"headGroupSpec": {"template": {"spec": pod}}}})
    }

    fn delivered(sources: &[ConfigMap], in_member: Option<&RayClusterSpec>, adopted: Option<String>) -> RayClusterSpec {
        let mut spec = spec();
        Delivery::of("chat", &spec.clone(), sources, in_member.into_iter(), adopted).attach_to(&mut spec);
        serde_json::from_value(spec["rayClusterConfig"].take()).unwrap()
    }

    #[test]
    fn a_spec_refers_to_its_own_contents_and_to_the_members_config_maps_as_before() {
        let names = |code| {
            Vec::from_iter(references::config_maps(&json!(delivered(
                &[map("code", code)],
                None,
                None
            ))))
        };
        let (first, second) = (names("one"), names("two"));
        assert!(first[0].starts_with("code-") && first[0] != second[0]);
        assert_eq!((&first, first[1].as_str()), (&names("one"), "the-members-own"));
    }

    #[test]
    fn a_config_map_that_no_pod_names_keeps_its_name_and_still_changes_the_spec() {
        let with = |text| delivered(&[map("code", "one"), map("notes", text)], None, None);
        assert_ne!(with("a"), with("b"));
        assert_eq!(
            with("a"),
            delivered(&[map("code", "one"), map("notes", "a")], Some(&with("a")), None)
        );
    }

    #[test]
    fn contents_that_run_under_their_own_names_stay_there_and_others_do_not_replace_them() {
        let (same, other) = ([map("code", "one")], [map("code", "two")]);
        let adopted: RayClusterSpec = serde_json::from_value(spec()["rayClusterConfig"].take()).unwrap();
        let mut annotated = adopted.clone();
        annotated.head_group_spec.node.template.json["metadata"]["annotations"][UNVERSIONED] =
            contents_digest(&same).into();
        for (running, digest) in [(adopted, Some(contents_digest(&same))), (annotated, None)] {
            assert_eq!(delivered(&same, Some(&running), digest.clone()), running);
            assert_eq!(delivered(&other, Some(&running), digest), delivered(&other, None, None));
        }
    }

    #[test]
    fn the_longest_name_stays_valid() {
        let name = format!("{}.{}", "a".repeat(241), "b".repeat(11));
        assert!(names::dns_subdomain(&versioned_name("chat", &map(&name, ""))).is_ok());
    }
}
