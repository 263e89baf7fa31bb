//! A copy in an incremental upgrade has two RayClusters. The gateway probes, chooses and judges each as a copy of its own.

use std::borrow::Cow;

use rayfleet_proto::{Backend, Tier};

/// A backend of the route table, or one of its two halves.
pub struct Half<'a> {
    pub backend: Cow<'a, Backend>,
    /// The name by which the member ingress knows the new RayCluster. `None` for the one at the copy's own address.
    pub new_cluster: Option<&'a str>,
}

pub fn halves(backend: &Backend) -> Vec<Half<'_>> {
    let Some(new) = &backend.new_cluster else {
        return vec![Half {
            backend: Cow::Borrowed(backend),
            new_cluster: None,
        }];
    };
    let percent = new.traffic_percent.min(100);
    let is_primary = backend.tier() == Tier::Primary;
    let weight = if is_primary { backend.weight } else { 100 };
    let new_weight = weight.saturating_mul(percent).div_ceil(100);
    let mut old_half = Backend {
        weight: weight - new_weight,
        ..backend.clone()
    };
    // It still takes the requests that the new RayCluster fails.
    if is_primary && old_half.weight == 0 {
        old_half.set_tier(Tier::Standby);
    }
    let mut new_half = Backend {
        weight: new_weight,
        revision: new.revision,
        max_ongoing_requests: new.max_ongoing_requests,
        doubted: false,
        next_address: String::new(),
        ..backend.clone()
    };
    if percent == 0 {
        new_half.set_tier(Tier::LastResort);
    }
    let half = |backend, new_cluster| Half {
        backend: Cow::Owned(backend),
        new_cluster,
    };
    vec![half(old_half, None), half(new_half, Some(&*new.name))]
}

#[cfg(test)]
mod tests {
    use rayfleet_proto::NewCluster;

    use super::*;

    #[test]
    fn the_copys_share_is_divided_and_a_half_without_any_is_only_a_fallback() {
        for (tier, weight, traffic_percent, expected) in [
            (Tier::Primary, 50, 25, [(Tier::Primary, 37), (Tier::Primary, 13)]),
            (Tier::Primary, 100, 0, [(Tier::Primary, 100), (Tier::LastResort, 0)]),
            (Tier::Primary, 10, 100, [(Tier::Standby, 0), (Tier::Primary, 10)]),
            (Tier::Standby, 0, 25, [(Tier::Standby, 75), (Tier::Standby, 25)]),
        ] {
            let backend = Backend {
                tier: tier.into(),
                weight,
                new_cluster: Some(NewCluster {
                    traffic_percent,
                    ..NewCluster::default()
                }),
                ..Backend::default()
            };
            let halves = halves(&backend).into_iter();
            let found: Vec<_> = halves.map(|half| (half.backend.tier(), half.backend.weight)).collect();
            assert_eq!(found, expected);
        }
    }
}
