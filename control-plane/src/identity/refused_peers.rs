//! Who has lately failed to authenticate, so that an operator can tell that from silence.

use std::{collections::BTreeMap, net::IpAddr, time::Duration};

use parking_lot::Mutex;
use rayfleet_planner::Time;
use rayfleet_proto::RefusedPeer;

use crate::clock;

const MAX_ENTRIES: usize = 100;
const SHOWN_FOR: Duration = Duration::from_secs(60);

/// When each address was last refused for each cause.
#[derive(Default)]
pub struct RefusedPeers(Mutex<BTreeMap<(IpAddr, &'static str), Time>>);

impl RefusedPeers {
    pub fn record(&self, address: IpAddr, cause: &'static str) {
        let now = clock::now();
        let mut all = self.0.lock();
        all.retain(|_, at| *at + SHOWN_FOR > now);
        if let Some(at) = all.get_mut(&(address, cause)) {
            *at = now;
        } else if all.len() < MAX_ENTRIES {
            all.insert((address, cause), now);
            tracing::warn!(%address, cause, "a caller failed to authenticate");
        }
    }

    pub fn list(&self) -> Vec<RefusedPeer> {
        let all = self.0.lock();
        all.iter()
            .filter(|(_, at)| **at + SHOWN_FOR > clock::now())
            .map(|((address, cause), _)| RefusedPeer {
                address: address.to_string(),
                cause: (*cause).to_owned(),
            })
            .collect()
    }
}
