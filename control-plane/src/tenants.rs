//! What an admin allows each namespace: its quota, its highest priority, and the hosts that are tied to it.

use std::{collections::BTreeMap, fs, path::Path};

use anyhow::{Context, Result};
use rayfleet_resources::{Problems, names, quantity::Quantity, yaml};
use serde::Deserialize;

const DEFAULT_QUOTA: Amount = Amount {
    services: 20_000,
    clusters: 2_000,
    templates: 1_000,
    bytes: 256 << 20,
};

/// Half of etcd's default quota, which leaves room for its history and for the fleet's own records.
const DEFAULT_TOTAL_BYTES: u64 = 1 << 30;

/// What a namespace stores, or may store.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Amount {
    pub services: u64,
    pub clusters: u64,
    pub templates: u64,
    pub bytes: u64,
}

/// The contents of the file for `--tenants`.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Tenants {
    /// For all namespaces together.
    total_storage: Option<Quantity>,
    /// For every namespace.
    quota: Quota,
    /// The highest `placement.priority`, for every namespace.
    max_priority: Option<i32>,
    namespaces: BTreeMap<String, Tenant>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct Tenant {
    quota: Quota,
    max_priority: Option<i32>,
    /// Each is a host, or `*.` and a domain.
    hosts: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Quota {
    services: Option<u64>,
    clusters: Option<u64>,
    templates: Option<u64>,
    storage: Option<Quantity>,
}

impl Quota {
    fn or(&self, fallback: Amount) -> Amount {
        Amount {
            services: self.services.unwrap_or(fallback.services),
            clusters: self.clusters.unwrap_or(fallback.clusters),
            templates: self.templates.unwrap_or(fallback.templates),
            bytes: self.storage.map_or(fallback.bytes, |size| size.millis() / 1000),
        }
    }
}

impl Tenants {
    pub fn read(path: &Path) -> Result<Self> {
        let read = || Self::parse(&fs::read_to_string(path)?);
        read().with_context(|| format!("--tenants {}", path.display()))
    }

    pub fn parse(text: &str) -> Result<Self> {
        let mut documents = yaml::documents(text).map_err(anyhow::Error::msg)?;
        anyhow::ensure!(documents.len() <= 1, "it must have one document");
        let Some(mut document) = documents.pop() else {
            return Ok(Self::default());
        };
        yaml::normalize(&mut document);
        let tenants: Self = rayfleet_resources::parse(&document).map_err(Problems::from)?;
        let mut problems = Problems::default();
        for (namespace, tenant) in &tenants.namespaces {
            let field = format!("namespaces.{namespace}");
            problems.check(&field, names::dns_label(namespace));
            for (index, pattern) in tenant.hosts.iter().enumerate() {
                let host = pattern.strip_prefix("*.").unwrap_or(pattern);
                problems.check(format!("{field}.hosts[{index}]"), names::dns_subdomain(host));
            }
        }
        problems.into_result()?;
        Ok(tenants)
    }

    pub fn total_bytes(&self) -> u64 {
        self.total_storage
            .map_or(DEFAULT_TOTAL_BYTES, |size| size.millis() / 1000)
    }

    pub fn quota(&self, namespace: &str) -> Amount {
        let common = self.quota.or(DEFAULT_QUOTA);
        self.namespaces
            .get(namespace)
            .map_or(common, |tenant| tenant.quota.or(common))
    }

    pub fn max_priority(&self, namespace: &str) -> i32 {
        let own = self.namespaces.get(namespace).and_then(|tenant| tenant.max_priority);
        own.or(self.max_priority).unwrap_or(i32::MAX)
    }

    pub fn has(&self, namespace: &str) -> bool {
        self.namespaces.contains_key(namespace)
    }

    /// The namespaces with the narrowest pattern that matches `host`. It is empty if the host is tied to none.
    pub fn owners_of(&self, host: &str) -> Vec<&str> {
        for pattern in [host.to_owned()].into_iter().chain(names::wildcards_over(host)) {
            let owners = self.namespaces.iter().filter(|(_, it)| it.hosts.contains(&pattern));
            let owners: Vec<_> = owners.map(|(namespace, _)| namespace.as_str()).collect();
            if !owners.is_empty() {
                return owners;
            }
        }
        Vec::new()
    }

    /// Whether `host` is a wildcard that covers a host which is tied only to other namespaces.
    pub fn covers_foreign_host(&self, host: &str, namespace: &str) -> bool {
        let Some(suffix) = host.strip_prefix('*') else {
            return false;
        };
        let mut patterns = self.namespaces.values().flat_map(|tenant| &tenant.hosts);
        patterns.any(|pattern| pattern.ends_with(suffix) && !self.owners_of(pattern).contains(&namespace))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_namespaces_own_quota_comes_before_the_common_one_and_that_before_the_default() {
        let text = "quota: {services: 5, clusters: 6}\nnamespaces: {ml: {quota: {services: 7, storage: 1Gi}}}";
        let tenants = Tenants::parse(text).unwrap();
        let common = Amount {
            services: 5,
            clusters: 6,
            ..DEFAULT_QUOTA
        };
        assert_eq!(tenants.quota("web"), common);
        assert_eq!(
            tenants.quota("ml"),
            Amount {
                services: 7,
                bytes: 1 << 30,
                ..common
            }
        );
        assert_eq!(Tenants::parse("# nothing yet").unwrap().quota("ml"), DEFAULT_QUOTA);
    }

    #[test]
    fn the_narrowest_pattern_decides_who_has_a_host() {
        let text = "namespaces:
          web: {hosts: ['*.example.com', login.ml.example.com]}
          ml: {hosts: ['*.ml.example.com']}
          ml-next: {hosts: ['*.ml.example.com']}";
        let tenants = Tenants::parse(text).unwrap();
        assert_eq!(tenants.owners_of("a.b.example.com"), ["web"]);
        assert_eq!(tenants.owners_of("chat.ml.example.com"), ["ml", "ml-next"]);
        assert_eq!(tenants.owners_of("login.ml.example.com"), ["web"]);
        assert!(tenants.owners_of("example.com").is_empty() && tenants.owners_of("myexample.com").is_empty());
    }

    #[test]
    fn a_mistake_is_named() {
        for (text, field) in [
            ("namespaces: {ml: {host: [a.b]}}", "namespaces.ml.host"),
            ("namespaces: {ml: {hosts: ['a.*.b']}}", "namespaces.ml.hosts[0]"),
            ("quota: {storage: 1 gig}", "quota.storage"),
        ] {
            let error = Tenants::parse(text).err().unwrap().to_string();
            assert!(error.starts_with(field), "{error}");
        }
    }
}
