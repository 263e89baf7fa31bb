//! Where a copy is between being placed and being deleted.
//!
//! A transition that does not apply to a state leaves that state as it is.

use rayfleet_resources::names::MemberName;
use serde::{Deserialize, Serialize};

use crate::{CopyReason, CopyRole};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "state", rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum Lifecycle {
    /// The copy tries a new revision, and takes another copy's traffic in steps. It does not count as one of the
    /// service's copies yet.
    Relocating(Relocation),
    Standby,
    Active,
    /// The copy no longer counts, so another is placed. It keeps working until that one can be relied on.
    Evicted {
        cause: Eviction,
        is_active: bool,
    },
    /// The copy has left the route table, and its requests are ending. It is taken back if it is needed after all.
    Draining {
        eviction: Option<Eviction>,
    },
    /// The copy's agent is told to delete it. There is no way back.
    Removing {
        eviction: Option<Eviction>,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Relocation {
    /// The member of the copy that is being replaced.
    pub from: MemberName,
    /// An index into `rollout.steps`.
    pub step: usize,
}

/// Why a copy is being replaced although its member is there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Eviction {
    ApplicationFailing,
    Unschedulable,
    ManualFailover,
    FailedBack,
    Relocated,
    RelocationAbandoned,
    Preempted,
}

impl From<Eviction> for CopyReason {
    fn from(eviction: Eviction) -> Self {
        match eviction {
            Eviction::ApplicationFailing => Self::ApplicationFailing,
            Eviction::Unschedulable => Self::Unschedulable,
            Eviction::ManualFailover => Self::ManualFailover,
            Eviction::FailedBack => Self::FailedBack,
            Eviction::Relocated => Self::Relocated,
            Eviction::RelocationAbandoned => Self::RelocationAbandoned,
            Eviction::Preempted => Self::Preempted,
        }
    }
}

impl Lifecycle {
    pub(crate) fn in_service(is_active: bool) -> Self {
        if is_active { Self::Active } else { Self::Standby }
    }

    pub(super) fn role(&self) -> CopyRole {
        match self {
            Self::Active | Self::Evicted { is_active: true, .. } => CopyRole::Active,
            Self::Standby | Self::Evicted { is_active: false, .. } | Self::Relocating(_) => CopyRole::Standby,
            Self::Draining { .. } | Self::Removing { .. } => CopyRole::Draining,
        }
    }

    pub(super) fn eviction(&self) -> Option<Eviction> {
        match *self {
            Self::Evicted { cause, .. } => Some(cause),
            Self::Draining { eviction } | Self::Removing { eviction } => eviction,
            Self::Relocating(_) | Self::Standby | Self::Active => None,
        }
    }

    /// Makes the copy active or a standby. That ends a relocation or a drain, but not an eviction.
    pub(super) fn assign(&mut self, is_active: bool) {
        *self = match *self {
            Self::Relocating(_) | Self::Standby | Self::Active | Self::Draining { eviction: None } => {
                Self::in_service(is_active)
            }
            Self::Evicted { cause, .. } | Self::Draining { eviction: Some(cause) } => {
                Self::Evicted { cause, is_active }
            }
            Self::Removing { .. } => return,
        };
    }

    pub(super) fn advance_relocation(&mut self) {
        if let Self::Relocating(relocation) = self {
            relocation.step += 1;
        }
    }

    pub(super) fn end_relocation(&mut self) {
        if let Self::Relocating(_) = self {
            *self = Self::Standby;
        }
    }

    pub(super) fn evict(&mut self, cause: Eviction) {
        if let Self::Relocating(_) | Self::Standby | Self::Active = self {
            *self = Self::Evicted {
                cause,
                is_active: *self == Self::Active,
            };
        }
    }

    pub(super) fn cancel_eviction(&mut self) {
        if let Self::Evicted { is_active, .. } = *self {
            *self = Self::in_service(is_active);
        }
    }

    pub(super) fn drain(&mut self) {
        if self.role() != CopyRole::Draining {
            *self = Self::Draining {
                eviction: self.eviction(),
            };
        }
    }

    pub(super) fn remove(&mut self) {
        if let Self::Draining { eviction } = *self {
            *self = Self::Removing { eviction };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CAUSE: Eviction = Eviction::ApplicationFailing;

    #[test]
    fn a_removal_cannot_be_undone() {
        let transitions: [fn(&mut Lifecycle); 6] = [
            |state| state.assign(true),
            |state| state.assign(false),
            |state| state.evict(CAUSE),
            Lifecycle::cancel_eviction,
            Lifecycle::end_relocation,
            Lifecycle::drain,
        ];
        for transition in transitions {
            let mut state = Lifecycle::Removing { eviction: None };
            transition(&mut state);
            assert_eq!(state, Lifecycle::Removing { eviction: None });
        }
    }

    #[test]
    fn a_copy_is_removed_only_after_a_drain() {
        let mut state = Lifecycle::Active;
        state.remove();
        assert_eq!(state, Lifecycle::Active);
        state.drain();
        state.remove();
        assert_eq!(state, Lifecycle::Removing { eviction: None });
    }

    #[test]
    fn an_evicted_copy_that_is_taken_back_from_a_drain_is_still_evicted() {
        let mut state = Lifecycle::Active;
        state.evict(CAUSE);
        state.drain();
        state.assign(false);
        assert_eq!(
            state,
            Lifecycle::Evicted {
                cause: CAUSE,
                is_active: false
            }
        );
    }
}
