//! What `rayfleet doctor` can find, with its texts.

use std::{
    fmt::{self, Display, Formatter},
    time::Duration,
};

use humantime::format_duration;
use rayfleet_reasons::{Reason, reasons};

reasons! {
    pub enum Diagnosis {
        /// An agent or a gateway replica sends no heartbeats.
        #[action = "Read its log, and check its way to the control plane. If it is gone for good, run `rayfleet delete member` or `rayfleet revoke`."]
        Silent = "Silent",
        /// A check could not be made, so it may hide a fault.
        #[action = "Read the message, and run the command again. A program of an older version answers no checks."]
        NotChecked { cause: String } = "NotChecked",
        /// The member's Kubernetes denies its agent a right that the agent needs.
        #[action = "Upgrade the agent's chart, or add the right to the agent's role."]
        MissingRight { right: String } = "MissingRight",
        /// The member lacks a kind that its agent accepts, or its CRD would drop a field of a spec.
        #[action = "Install or upgrade the CRD, or do not use that field in this member."]
        MissingDefinition { what: String } = "MissingDefinition",
        /// A gateway replica cannot open a connection to a member.
        #[action = "Open that port to the gateway, and check that the member's ingress runs. For a tunnel, open the gateway's tunnel port to the member."]
        PathBlocked { member: String, address: String, cause: String } = "PathBlocked",
        /// A gateway replica reaches a member.
        #[action = "Nothing."]
        PathOpen { member: String, address: String, round_trip: Duration } = "PathOpen",
        /// A clock differs from the control plane's by 5 s or more. From a minute on, that is an error.
        #[action = "Turn on time synchronization on that node. Certificates, leases and deadlines depend on it."]
        ClockSkewed { by: Duration, is_ahead: bool } = "ClockSkewed",
        /// A program has another version than the control plane.
        #[action = "Finish the upgrade."]
        VersionDiffers { version: String } = "VersionDiffers",
        /// A certificate, the CA or a long-lived token has expired, or will within 14 days.
        #[action = "Replace it. For the CA, run `rayfleet ca rotate`."]
        Expiring { what: String, left: Duration } = "Expiring",
        /// The namespaces have used 80% of their room in the store, or more.
        #[action = "Delete services that you no longer need, or raise `totalStorage` in `--tenants`."]
        StoreFilling { percent: u64 } = "StoreFilling",
        /// The fleet has only one of something.
        #[action = "Add a second one, in another place."]
        SinglePointOfFailure { what: String } = "SinglePointOfFailure",
        /// Some services would not survive the loss of a member.
        #[action = "Run `rayfleet get services`, and read their condition `Protected`."]
        Unprotected { services: u32 } = "Unprotected",
        /// The fleet is frozen, so no lost copy is replaced.
        #[action = "Run `rayfleet unfreeze`."]
        Frozen = "Frozen",
    }
}

/// Ordered with the worst first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Severity {
    Error,
    Warning,
    Info,
}

impl Diagnosis {
    pub fn severity(&self) -> Severity {
        match self {
            Self::Silent | Self::MissingRight { .. } | Self::PathBlocked { .. } => Severity::Error,
            Self::ClockSkewed { by, .. } if by.as_secs() >= 60 => Severity::Error,
            Self::Expiring { left, .. } if left.is_zero() => Severity::Error,
            Self::StoreFilling { percent } if *percent >= 99 => Severity::Error,
            Self::PathOpen { .. } => Severity::Info,
            _ => Severity::Warning,
        }
    }

    pub fn action(&self) -> &'static str {
        let row = Self::ROWS.iter().find(|row| row.name == self.name());
        row.map_or("", |row| row.action)
    }
}

impl Display for Diagnosis {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Silent => f.write_str("it sends no heartbeats"),
            Self::NotChecked { cause } => f.write_str(cause),
            Self::MissingRight { right } => write!(f, "the agent may not {right}"),
            Self::MissingDefinition { what } => write!(f, "its Kubernetes does not know {what}"),
            Self::PathBlocked { member, address, cause } => write!(f, "it cannot reach {member} at {address}: {cause}"),
            Self::PathOpen {
                member,
                address,
                round_trip,
            } => {
                write!(
                    f,
                    "it reaches {member} at {address} in {:.1} ms",
                    round_trip.as_secs_f64() * 1e3
                )
            }
            Self::ClockSkewed { by, is_ahead } => {
                let direction = if *is_ahead { "ahead of" } else { "behind" };
                write!(
                    f,
                    "its clock is {} {direction} the control plane's",
                    format_duration(*by)
                )
            }
            Self::VersionDiffers { version } => {
                write!(
                    f,
                    "it has version {version}, and the control plane has {}",
                    rayfleet_startup::VERSION
                )
            }
            Self::Expiring { what, left } if left.is_zero() => write!(f, "{what} has expired"),
            Self::Expiring { what, left } => write!(f, "{what} expires in {}", format_duration(*left)),
            Self::StoreFilling { percent } => write!(f, "{percent}% of the room in the store is used"),
            Self::SinglePointOfFailure { what } => f.write_str(what),
            Self::Unprotected { services } => {
                write!(f, "services that would not survive the loss of a member: {services}")
            }
            Self::Frozen => f.write_str("the fleet is frozen"),
        }
    }
}
