//! Kubernetes' rules for names and labels.

use std::{borrow::Borrow, collections::BTreeMap, fmt, ops::Deref, sync::Arc};

use serde::{Deserialize, Serialize};

use crate::Problems;

pub const MAX_LABEL: usize = 63;
const MAX_SUBDOMAIN: usize = 253;

/// The namespace and name of a service, or of any other namespaced object.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ObjectKey {
    pub namespace: String,
    pub name: String,
}

impl ObjectKey {
    /// The host that always leads to the service with this key.
    pub fn host(&self) -> String {
        format!("{}.{}", self.name, self.namespace)
    }

    pub fn new(namespace: impl Into<String>, name: impl Into<String>) -> Self {
        Self {
            namespace: namespace.into(),
            name: name.into(),
        }
    }

    /// The key under which the capacity of the pinned cluster of this name is reserved. It cannot collide with a
    /// service's key, since no service name has a slash.
    pub fn pinned_cluster_key(&self) -> Self {
        Self::new(&self.namespace, format!("cluster/{}", self.name))
    }
}

impl fmt::Display for ObjectKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

/// The wildcards that match `host`, the narrowest first.
pub fn wildcards_over(host: &str) -> impl Iterator<Item = String> {
    host.match_indices('.').map(|(dot, _)| format!("*{}", &host[dot..]))
}

/// The name of a member of the fleet. It is cheap to clone, and a map with such keys can be searched by `&str`.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub struct MemberName(Arc<str>);

impl MemberName {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl Deref for MemberName {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl Borrow<str> for MemberName {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl From<&str> for MemberName {
    fn from(name: &str) -> Self {
        Self(name.into())
    }
}

impl From<String> for MemberName {
    fn from(name: String) -> Self {
        Self(name.into())
    }
}

impl From<MemberName> for String {
    fn from(name: MemberName) -> Self {
        name.as_str().to_owned()
    }
}

impl fmt::Display for MemberName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

/// The number of one of a service's revisions. They count from 1, and the default of 0 stands for none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct RevisionNumber(pub u32);

impl RevisionNumber {
    pub fn next(self) -> Self {
        Self(self.0.saturating_add(1))
    }
}

impl fmt::Display for RevisionNumber {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

fn matches_name_pattern(text: &str, alphanumeric: fn(char) -> bool, punctuation: &str) -> bool {
    text.starts_with(alphanumeric)
        && text.ends_with(alphanumeric)
        && text.chars().all(|c| alphanumeric(c) || punctuation.contains(c))
}

fn is_dns_name(text: &str) -> bool {
    matches_name_pattern(text, |c| c.is_ascii_lowercase() || c.is_ascii_digit(), "-")
}

fn is_label_name(text: &str) -> bool {
    text.len() <= MAX_LABEL && matches_name_pattern(text, |c| c.is_ascii_alphanumeric(), "-_.")
}

fn check(is_valid: bool, text: &str, rule: impl fmt::Display) -> Result<(), String> {
    if is_valid {
        Ok(())
    } else {
        Err(format!("{text:?} must be {rule}"))
    }
}

pub fn dns_label(text: &str) -> Result<(), String> {
    let rule = "at most 63 lower-case letters, digits and '-', with no '-' at either end";
    check(text.len() <= MAX_LABEL && is_dns_name(text), text, rule)
}

/// Validates a DNS label, as a value parser for clap.
pub fn parse_dns_label(text: &str) -> Result<String, String> {
    dns_label(text).map(|()| text.to_owned())
}

/// Validates a name from which the names of Kubernetes Services are built.
pub fn service_name(text: &str, longest: usize) -> Result<(), String> {
    let is_valid = text.len() <= longest && is_dns_name(text) && text.starts_with(|c: char| c.is_ascii_lowercase());
    let rule = "lower-case letters, digits and '-', starting with a letter and not ending in '-'";
    check(is_valid, text, format_args!("at most {longest} {rule}"))
}

pub fn dns_subdomain(text: &str) -> Result<(), String> {
    let is_valid = text.len() <= MAX_SUBDOMAIN && text.split('.').all(is_dns_name);
    check(is_valid, text, "a DNS name: lower-case letters, digits, '-' and '.'")
}

pub fn label_key(text: &str) -> Result<(), String> {
    let is_valid = match text.split_once('/') {
        Some((prefix, name)) => dns_subdomain(prefix).is_ok() && is_label_name(name),
        None => is_label_name(text),
    };
    check(is_valid, text, "a label key, such as tier or example.com/tier")
}

pub fn label_value(text: &str) -> Result<(), String> {
    let rule = "at most 63 letters, digits, '-', '_' and '.', with a letter or digit at each end";
    check(text.is_empty() || is_label_name(text), text, rule)
}

/// Joins `stem` and `suffix` in at most `longest` characters. A truncated stem gets a hash, so that it stays unique.
pub fn fit(stem: &str, suffix: &str, longest: usize) -> String {
    if stem.len() + suffix.len() <= longest {
        return format!("{stem}{suffix}");
    }
    let hash = &crate::digest(&stem.into())[..6];
    let stem_length = longest.saturating_sub(suffix.len() + hash.len());
    format!("{}{hash}{suffix}", &stem[..stem.floor_char_boundary(stem_length)])
}

pub fn check_annotations(problems: &mut Problems, field: &str, annotations: &BTreeMap<String, String>) {
    const MAX_BYTES: usize = 256 << 10;
    for key in annotations.keys() {
        let rule = "an annotation's key, such as owner or example.com/owner";
        problems.check(field, check(label_key(&key.to_lowercase()).is_ok(), key, rule));
    }
    let bytes: usize = annotations.iter().map(|(key, value)| key.len() + value.len()).sum();
    let cause = format_args!("take {bytes} bytes; the limit is {MAX_BYTES}");
    problems.require(bytes <= MAX_BYTES, field, cause);
}

pub fn check_labels(problems: &mut Problems, field: &str, labels: &BTreeMap<String, String>) {
    for (key, value) in labels {
        problems.check(field, label_key(key).and_then(|()| label_value(value)));
    }
}
