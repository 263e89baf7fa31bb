//! How far a copy has come with its revision.
//!
//! A transition that does not apply to a state leaves that state as it is.

use serde::{Deserialize, Serialize};

use crate::Time;

/// While `is_vacating` is set, the copy's traffic is kept elsewhere so that its replicas can restart.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "state", rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum Update {
    /// The copy has run its revision for as long as it had to, or was placed with a good one.
    Proven,
    /// The copy is proven, and its traffic is moving away because the next revision will restart its replicas.
    Vacating,
    /// The copy has a revision that it does not run well yet.
    Deploying { is_vacating: bool },
    /// The copy has run its revision without a break since that time.
    Baking { since: Time, is_vacating: bool },
}

impl Update {
    pub(super) fn is_proven(self) -> bool {
        matches!(self, Self::Proven | Self::Vacating)
    }

    pub(super) fn is_vacating(self) -> bool {
        match self {
            Self::Proven => false,
            Self::Vacating => true,
            Self::Deploying { is_vacating } | Self::Baking { is_vacating, .. } => is_vacating,
        }
    }

    pub(super) fn set_vacating(&mut self, vacating: bool) {
        match self {
            Self::Proven | Self::Vacating => *self = if vacating { Self::Vacating } else { Self::Proven },
            Self::Deploying { is_vacating } | Self::Baking { is_vacating, .. } => *is_vacating = vacating,
        }
    }

    /// The copy must prove its revision from the start.
    pub(super) fn deploy(&mut self) {
        *self = Self::Deploying {
            is_vacating: self.is_vacating(),
        };
    }

    pub(super) fn bake_from(&mut self, since: Time) {
        if !self.is_proven() {
            *self = Self::Baking {
                since,
                is_vacating: self.is_vacating(),
            };
        }
    }

    pub(super) fn prove(&mut self) {
        if let Self::Baking { is_vacating, .. } = *self {
            *self = if is_vacating { Self::Vacating } else { Self::Proven };
        }
    }
}
