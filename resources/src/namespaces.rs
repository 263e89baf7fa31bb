//! The namespaces that a member lets the fleet use.

/// The allowed and the reserved namespaces. Each pattern is a name, or a prefix followed by `*`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NamespacePolicy {
    /// The patterns of the namespaces that the fleet may use. An empty list allows all that are not reserved.
    pub allowed: Vec<String>,
    /// The patterns of the namespaces that are refused, unless `allowed` has the exact name.
    pub reserved: Vec<String>,
}

impl NamespacePolicy {
    pub fn allows(&self, namespace: &str) -> bool {
        let matches = |pattern: &String| {
            pattern
                .strip_suffix('*')
                .map_or(pattern == namespace, |start| namespace.starts_with(start))
        };
        self.allowed.iter().any(|name| name == namespace)
            || ((self.allowed.is_empty() || self.allowed.iter().any(matches)) && !self.reserved.iter().any(matches))
    }
}

#[cfg(test)]
mod tests {
    use super::NamespacePolicy;

    #[test]
    fn a_reserved_namespace_must_be_allowed_by_its_whole_name() {
        let allows = |allowed: &[&str]| {
            let allowed = allowed.iter().map(ToString::to_string).collect();
            let policy = NamespacePolicy {
                allowed,
                reserved: vec!["kube-*".into()],
            };
            ["ml-chat", "web", "kube-public"].map(|namespace| policy.allows(namespace))
        };
        assert_eq!([allows(&[]), allows(&["*"])], [[true, true, false]; 2]);
        assert_eq!(allows(&["ml-*", "kube-public"]), [true, false, true]);
    }
}
