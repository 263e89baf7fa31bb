//! Which of a service's revisions have been found good or bad.

use std::collections::BTreeMap;

use rayfleet_resources::names::RevisionNumber;
use serde::{Deserialize, Serialize};

use crate::Baseline;

const MAX_FAILURES: usize = 10;
const MAX_CAUSE_BYTES: usize = 1000;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Revisions {
    /// The first revision that Ray ran, and from then on the last that was rolled out to the end.
    pub good: Option<RevisionNumber>,
    /// None of these is tried again. A retry has a new number.
    pub failures: BTreeMap<RevisionNumber, Failure>,
    /// The good revision's when the trial of another began. A restart forgets what gateways have counted.
    pub baseline: Option<Baseline>,
    /// The best evidence for the latest revision that has passed a bake.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) proof: Option<(RevisionNumber, Proof)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    pub cause: String,
}

/// The evidence on which a revision has passed, weakest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Proof {
    /// It is scaled to zero, and nothing could make it start a replica.
    NoReplica,
    Replicas,
    Probe,
    /// It has answered so many requests.
    Requests(u64),
}

impl Revisions {
    pub fn proof_of(&self, revision: RevisionNumber) -> Option<Proof> {
        self.proof.filter(|(of, _)| *of == revision).map(|(_, proof)| proof)
    }

    pub(crate) fn add_proof(&mut self, revision: RevisionNumber, proof: Proof) {
        let best = self.proof_of(revision).map_or(proof, |earlier| earlier.max(proof));
        self.proof = Some((revision, best));
    }

    pub(crate) fn mark_failed(&mut self, revision: RevisionNumber, mut cause: String) {
        cause.truncate(cause.floor_char_boundary(MAX_CAUSE_BYTES));
        self.failures.insert(revision, Failure { cause });
        if self.failures.len() > MAX_FAILURES {
            self.failures.pop_first();
        }
    }
}
