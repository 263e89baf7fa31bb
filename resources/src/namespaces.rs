//! The namespaces that a member lets the fleet use.

/// Each pattern is a name, or the start of names followed by `*`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NamespacePolicy {
    /// If there are any, only these.
    pub allowed: Vec<String>,
    /// Unless `allowed` has the very name.
    pub reserved: Vec<String>,
}

impl NamespacePolicy {
    pub fn allows(&self, namespace: &str) -> bool {
        let matches = |pattern: &String| {
            pattern.strip_suffix('*').map_or(pattern == namespace, |start| namespace.starts_with(start))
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
            let policy = NamespacePolicy { allowed, reserved: vec!["kube-*".into()] };
            ["ml-chat", "web", "kube-public"].map(|namespace| policy.allows(namespace))
        };
        assert_eq!([allows(&[]), allows(&["*"])], [[true, true, false]; 2]);
        assert_eq!(allows(&["ml-*", "kube-public"]), [true, false, true]);
    }
}
