//! All that the ingress knows. It is kept in a file too, so that a restart needs no Kubernetes API.

use std::{
    convert::Infallible,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use anyhow::Result;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::{Client, runtime::watcher};
use rayfleet_startup::{files, process::describe};
use serde::{Deserialize, Serialize};
use tokio::{sync::watch, task::spawn_blocking, time::sleep};

use super::proxies::Proxies;
use crate::{
    identity::Admission,
    kubernetes::{Cache, FLEET_LABEL, Scope, key_of},
};

const FORMAT: u32 = 1;
const FILE: &str = "ingress.json";
/// The file is written at most this often.
const SAVE_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Clone, Default)]
pub struct State {
    /// `None` until the agent has joined a fleet.
    pub admission: watch::Sender<Option<Admission>>,
    pub proxies: watch::Sender<Proxies>,
    /// Some gateway has answered on a tunnel since the start.
    pub has_tunnelled: Arc<AtomicBool>,
}

#[derive(Serialize, Deserialize)]
struct Saved {
    format: u32,
    admission: Option<Admission>,
    proxies: Proxies,
}

impl State {
    /// Whether there are gateways to dial, and none has answered yet.
    pub fn lacks_tunnel(&self) -> bool {
        let admission = self.admission.borrow();
        let mut tunnels = admission.iter().flat_map(|admission| &admission.gateways.tunnels);
        tunnels.any(|tunnel| !tunnel.replicas.is_empty()) && !self.has_tunnelled.load(Ordering::Relaxed)
    }

    /// Returns whether there was a file. One that cannot be used is only logged, since Kubernetes has it all.
    pub fn restore(&self, folder: &Path) -> bool {
        let path = folder.join(FILE);
        let read = || {
            let json = files::read_if_present(&path)?;
            json.map(|json| files::decode_versioned::<Saved>(&json, FORMAT))
                .transpose()
        };
        match read() {
            Ok(Some(saved)) => {
                self.admission.send_replace(saved.admission);
                self.proxies.send_replace(saved.proxies);
                true
            }
            Ok(None) => false,
            // Not the cause, which may quote the key.
            Err(_) => {
                tracing::warn!(file = %path.display(), "ignoring a file that cannot be read");
                false
            }
        }
    }

    /// Returns once Kubernetes has been read. The state follows it from then on.
    pub async fn follow(&self, client: &Client, scope: &Scope) {
        let admission = self.admission.clone();
        let admission = Admission::follow(client, move |new| drop(admission.send_replace(Some(new))));
        let slices =
            Cache::<EndpointSlice>::within(scope, client, watcher::Config::default().labels(FLEET_LABEL), Some);
        let ((), slices) = tokio::join!(admission, slices);

        let proxies = self.proxies.clone();
        let current = slices.clone();
        slices.listen(move |slice| {
            proxies.send_modify(|proxies| match current.get(&key_of(slice)) {
                Some(slice) => proxies.insert(&slice),
                None => proxies.remove(slice),
            });
        });
        // What the file had may be gone by now.
        self.proxies.send_modify(|proxies| {
            *proxies = Proxies::default();
            slices.all().iter().for_each(|slice| proxies.insert(slice));
        });
    }

    pub async fn keep_saved(&self, folder: PathBuf) -> Infallible {
        let mut admission = self.admission.subscribe();
        let mut proxies = self.proxies.subscribe();
        loop {
            tokio::select! {
                _ = admission.changed() => {}
                _ = proxies.changed() => {}
            }
            sleep(SAVE_INTERVAL).await;
            let saved = Saved {
                format: FORMAT,
                admission: admission.borrow_and_update().clone(),
                proxies: proxies.borrow_and_update().clone(),
            };
            if let Err(error) = save(saved, folder.join(FILE)).await {
                tracing::error!(cause = describe(&error), "a restart will need the Kubernetes API");
            }
        }
    }
}

async fn save(saved: Saved, path: PathBuf) -> Result<()> {
    spawn_blocking(move || files::write_private(&path, &serde_json::to_vec(&saved)?)).await?
}
