//! What this process may do at the moment. That depends on its Lease, and on whether KubeRay runs in the cluster.

mod choice;
mod kuberay;

use std::{sync::Arc, time::Duration};

use anyhow::{Result, bail};
use jiff::Timestamp;
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

pub use self::choice::RayOperator;
use self::{choice::choose, kuberay::KubeRay};
use crate::{
    kubernetes::{Caches, Permit, write},
    leader_election::LeaderElection,
};

/// KubeRay's lease runs out without any event.
const CHECK_PERIOD: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    /// This replica does not hold the Lease.
    Waiting,
    Operating,
    /// The built-in operator was chosen, but KubeRay runs too.
    StoodDown,
    BesideKubeRay,
}

pub struct ModeSwitch(watch::Sender<Mode>);

impl Default for ModeSwitch {
    fn default() -> Self {
        Self(watch::Sender::new(Mode::Waiting))
    }
}

impl ModeSwitch {
    /// True while the role is one of `modes`.
    pub fn permit(&self, modes: &'static [Mode]) -> Permit {
        let permit = watch::Sender::new(false);
        let mut changes = self.0.subscribe();
        let given = permit.subscribe();
        tokio::spawn(async move {
            loop {
                let is_given = modes.contains(&changes.borrow_and_update());
                permit.send_if_modified(|was_given| std::mem::replace(was_given, is_given) != is_given);
                if changes.changed().await.is_err() {
                    // A receiver goes on seeing the last value.
                    permit.send_replace(false);
                    return;
                }
            }
        });
        given
    }

    /// Returns only once another agent has taken over, since what this one remembers is then out of date.
    pub async fn run(&self, caches: &Arc<Caches>, election: &LeaderElection, asked: RayOperator) -> Result<()> {
        let kuberay = KubeRay::watch(caches).await;
        let mut states = election.states();
        let mut chosen = None;
        loop {
            let state = *states.borrow_and_update();
            let evidence = kuberay.evidence(Timestamp::now());
            if state.is_leading && chosen.is_none() {
                match choose(caches, asked, evidence.is_some()).await {
                    Ok(operator) => chosen = Some(operator),
                    Err(error) => {
                        tracing::warn!(cause = ?write::explain(&error), "choosing the Ray operator; trying again");
                        sleep(CHECK_PERIOD).await;
                    }
                }
            }
            let mode = match chosen {
                _ if state.was_replaced => bail!("another agent has taken the lease"),
                _ if !state.is_leading => Mode::Waiting,
                None => Mode::Waiting,
                Some(RayOperator::External) => Mode::BesideKubeRay,
                Some(_) if evidence.is_some() => Mode::StoodDown,
                Some(_) => Mode::Operating,
            };
            if *self.0.borrow() != mode {
                tracing::info!(role = ?mode, kuberay = evidence, "the agent's role changed");
                self.0.send_replace(mode);
            }
            let _ = timeout(CHECK_PERIOD, states.changed()).await;
        }
    }
}
