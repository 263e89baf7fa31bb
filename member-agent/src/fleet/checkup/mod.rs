//! What the agent tells `rayfleet doctor` about its cluster.

mod definitions;
mod rights;

use rayfleet_proto::CheckupAnswer;

use super::{exposure::Exposure, membership::Membership};
use crate::kubernetes::write::explain;

pub async fn answer(membership: &Membership, exposure: &Exposure) -> CheckupAnswer {
    let (rights, definitions) = tokio::join!(rights::missing(membership), definitions::missing(membership));
    let mut errors = Vec::new();
    let [missing_rights, missing_definitions] =
        [rights, definitions].map(|found| found.map_err(|error| errors.push(explain(&error))).unwrap_or_default());
    let ingress_address = exposure.uses_ingress().then(|| exposure.ingress_address(membership));
    if ingress_address == Some(None) {
        errors.push("the Service rayfleet-ingress has no node port or load balancer yet".to_owned());
    }
    CheckupAnswer {
        errors,
        missing_rights,
        missing_definitions,
        ingress_address: ingress_address.flatten().unwrap_or_default(),
        ..CheckupAnswer::default()
    }
}
