//! Why a member does not take a copy.

use std::fmt;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Obstacle {
    NotSelected,
    Cordoned,
    NamespaceRefused,
    Silent,
    /// A copy of this service could not start there a short while ago.
    Avoided,
    OverrideInvalid(String),
    NoRoom(String),
    Missing(String),
    Awaited,
    RoomUnknown,
    Unchecked,
    /// A service with a higher priority waits for its agent's word.
    Queued,
}

impl Obstacle {
    pub fn reason(&self) -> &'static str {
        match self {
            Self::NotSelected => "NotSelected",
            Self::Cordoned => "Cordoned",
            Self::NamespaceRefused => "NamespaceRefused",
            Self::Silent => "MemberSilent",
            Self::Avoided => "RecentlyFailed",
            Self::OverrideInvalid(_) => "OverrideInvalid",
            Self::NoRoom(_) => "NoRoom",
            Self::Missing(_) => "MissingDependency",
            Self::Awaited | Self::RoomUnknown | Self::Unchecked | Self::Queued => "WaitingForAgent",
        }
    }

    /// It will be gone, or turn into another, within seconds.
    pub fn is_passing(&self) -> bool {
        matches!(self, Self::Awaited | Self::RoomUnknown | Self::Unchecked | Self::Queued)
    }
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotSelected => f.write_str("it does not match memberSelector"),
            Self::Cordoned => f.write_str("it is cordoned"),
            Self::NamespaceRefused => f.write_str("it does not let the fleet use this namespace"),
            Self::Silent => f.write_str("its agent is silent"),
            Self::Avoided => f.write_str("a copy could not be scheduled there a short while ago"),
            Self::OverrideInvalid(cause) | Self::NoRoom(cause) => f.write_str(cause),
            Self::Missing(objects) => write!(f, "it lacks {objects}"),
            Self::Awaited => f.write_str("its agent has not connected yet"),
            Self::RoomUnknown => f.write_str("its agent has not reported its nodes yet"),
            Self::Queued => f.write_str("a service with a higher priority is being placed there"),
            Self::Unchecked => f.write_str("its agent has not yet looked for the objects that the spec names"),
        }
    }
}

/// Why no member takes a copy.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    pub reason: &'static str,
    pub message: String,
    /// The member whose word is waited for.
    pub awaited: Option<String>,
}

impl Refusal {
    pub(crate) fn new(reason: &'static str, message: impl Into<String>) -> Self {
        Self { reason, message: message.into(), awaited: None }
    }

    pub(crate) fn frozen() -> Self {
        Self::new("Frozen", "the fleet is frozen")
    }

    pub(crate) fn of(member: &str, obstacle: &Obstacle) -> Self {
        let awaited = obstacle.is_passing().then(|| member.to_owned());
        Self { reason: obstacle.reason(), message: format!("{member}: {obstacle}"), awaited }
    }
}
