//! Whether a namespace's ResourceQuotas would admit a copy's pods.

use std::collections::BTreeMap;

use rayfleet_resources::{
    names::ObjectKey,
    ray::Requirements,
    scheduling::{self, Amounts},
};

use crate::reasons::Shortage;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Quota {
    /// A resource that is not listed has no limit.
    pub free: Amounts,
    /// How many pods of each group of each copy exist, and so are no longer in `free`.
    pub admitted: BTreeMap<ObjectKey, BTreeMap<String, u64>>,
}

impl Quota {
    /// What a copy's pods request together. `count` gives their number from how many are wanted and how many exist.
    fn requested(&self, key: &ObjectKey, requirements: &Requirements, count: fn(u64, u64) -> u64) -> Amounts {
        let mut total = Amounts::new();
        for group in &requirements.groups {
            let admitted = self.admitted.get(key).and_then(|groups| groups.get(&group.name));
            let pods = count(group.pods, admitted.copied().unwrap_or(0));
            scheduling::combine(
                &mut total,
                &scheduling::times(&group.requests, pods),
                u64::saturating_add,
            );
        }
        total
    }

    /// `others` are the namespace's other copies in the member. Those that are `leaving` give back what they have.
    pub(super) fn admit<'a>(
        &self,
        key: &ObjectKey,
        requirements: &Requirements,
        others: impl Iterator<Item = (&'a ObjectKey, &'a Requirements)>,
        leaving: &[ObjectKey],
    ) -> Result<(), Shortage> {
        let (mut freed, mut promised) = (Amounts::new(), Amounts::new());
        for (other, requirements) in others {
            if leaving.contains(other) {
                let held = self.requested(other, requirements, |_, admitted| admitted);
                scheduling::combine(&mut freed, &held, u64::saturating_add);
            } else {
                let pending = self.requested(other, requirements, u64::saturating_sub);
                scheduling::combine(&mut promised, &pending, u64::saturating_add);
            }
        }
        for (resource, needed) in self.requested(key, requirements, u64::saturating_sub) {
            let Some(free) = self.free.get(&resource) else { continue };
            let of = |amounts: &Amounts| amounts.get(&resource).copied().unwrap_or(0);
            let left = free.saturating_add(of(&freed)).saturating_sub(of(&promised));
            if needed > left {
                return Err(Shortage::Quota { resource, needed, left });
            }
        }
        Ok(())
    }
}
