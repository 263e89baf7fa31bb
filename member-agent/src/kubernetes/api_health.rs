//! Whether the Kubernetes API answers. Watches cannot tell: one whose packets vanish looks like a quiet one.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use kube::Client;
use tokio::{sync::Notify, time::timeout};

const ROUTINE_PERIOD: Duration = Duration::from_secs(10);
const OUTAGE_PERIOD: Duration = Duration::from_secs(1);
const CHECK_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct ApiHealth {
    is_unreachable: AtomicBool,
    doubted: Notify,
}

impl ApiHealth {
    pub fn start(client: Client) -> Arc<Self> {
        let health = Arc::<Self>::default();
        let checked = health.clone();
        tokio::spawn(async move {
            loop {
                let answers = matches!(timeout(CHECK_TIMEOUT, client.apiserver_version()).await, Ok(Ok(_)));
                checked.is_unreachable.store(!answers, Ordering::Relaxed);
                let _ = timeout(if answers { ROUTINE_PERIOD } else { OUTAGE_PERIOD }, checked.doubted.notified()).await;
            }
        });
        health
    }

    /// Has it checked now.
    pub fn doubt(&self) {
        self.doubted.notify_one();
    }

    pub fn is_reachable(&self) -> bool {
        !self.is_unreachable.load(Ordering::Relaxed)
    }
}
