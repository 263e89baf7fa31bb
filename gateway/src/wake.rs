//! Wakes a warm standby when no other copy answers, with no help from the control plane.

use std::{
    collections::{HashMap, hash_map::Entry},
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use anyhow::Result;
use hyper_util::rt::TokioIo;
use rayfleet_probe::{Address, Dialer};
use rayfleet_proto::{WakeRequest, wake_api_client::WakeApiClient};
use rayfleet_startup::{join::Identity, process::describe, tls::agent_name};
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};
use tonic::transport::Channel;

use crate::{
    route::{Backend, Route},
    service::Service,
};

const PERIOD: Duration = Duration::from_millis(200);
const PERIOD_WHILE_SERVING: Duration = Duration::from_secs(1);
const NEXT_AFTER: Duration = Duration::from_secs(120);
const CALL_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Waker {
    pub identity: watch::Receiver<Identity>,
    pub dialer: Dialer,
}

impl Route {
    pub fn sleepers(&self) -> impl Iterator<Item = (&Backend, &Address)> {
        self.backends.iter().filter_map(|backend| Some((backend, backend.upstream.place.wake_address.as_ref()?)))
    }

    /// A late probe is not enough, since waking takes GPUs.
    fn needs_waking(&self) -> bool {
        let is_of_no_use =
            |it: &Backend| it.upstream.place.wake_address.is_some() || it.upstream.prober.liveness().failing;
        self.sleepers().next().is_some() && self.backends.iter().all(is_of_no_use)
    }
}

impl Waker {
    /// Does nothing unless it is needed and is not under way.
    pub fn rouse(self: &Arc<Self>, service: &Arc<Service>, route: &Route) {
        if route.needs_waking() && !service.is_being_woken.swap(true, Ordering::Relaxed) {
            tracing::info!(service = %service.name, "no copy answers, so a standby is being woken");
            tokio::spawn(self.clone().keep_awake(service.clone()));
        }
    }

    async fn keep_awake(self: Arc<Self>, service: Arc<Service>) {
        let (mut channels, mut complaint, started) = (HashMap::new(), None, Instant::now());
        while let Some(route) = Some(service.route()).filter(|route| route.needs_waking()) {
            let (mut pause, mut starting) = (PERIOD, 0);
            // One is enough, so the next is asked only if this one's agent does not answer, or it takes too long.
            for (backend, address) in route.sleepers() {
                backend.upstream.prober.note_use();
                let request = WakeRequest { service: route.source.service.clone() };
                let call = timeout(CALL_TIMEOUT, self.call(&mut channels, &backend.member, address, request));
                match call.await.map_err(anyhow::Error::from).flatten() {
                    Ok(serving) => {
                        if backend.upstream.is_woken.swap(serving, Ordering::Relaxed) != serving {
                            tracing::info!(service = %service.name, backend.member, serving, "a standby was woken");
                            service.announce_change();
                        }
                        pause = if serving { PERIOD_WHILE_SERVING } else { PERIOD };
                        starting += 1;
                        if serving || started.elapsed() < NEXT_AFTER * starting {
                            break;
                        }
                    }
                    Err(error) => {
                        channels.remove(&backend.member);
                        if complaint.replace(describe(&error)).is_none() {
                            tracing::warn!(backend.member, cause = complaint, "cannot wake a standby");
                        }
                    }
                }
            }
            drop(route);
            sleep(pause).await;
        }
        // The control plane may lower it again, so the next outage has to ask anew.
        service.route().sleepers().for_each(|(backend, _)| backend.upstream.is_woken.store(false, Ordering::Relaxed));
        service.is_being_woken.store(false, Ordering::Relaxed);
        service.announce_change();
    }

    async fn call(
        &self,
        channels: &mut HashMap<String, Channel>,
        member: &str,
        address: &Address,
        request: WakeRequest,
    ) -> Result<bool> {
        let channel = match channels.entry(member.to_owned()) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(unknown) => unknown.insert(self.connect(member, address).await?).clone(),
        };
        Ok(WakeApiClient::new(channel).wake(request).await?.into_inner().serving)
    }

    /// Through the dialer, since the member chose this address too.
    async fn connect(&self, member: &str, address: &Address) -> Result<Channel> {
        let endpoint = rayfleet_startup::connect::endpoint(address.to_string())?;
        let endpoint = endpoint.tls_config(self.identity.borrow().credentials.client_tls(&agent_name(member)))?;
        let (dialer, address) = (self.dialer.clone(), address.clone());
        let dial = tower::service_fn(move |_| {
            let (dialer, address) = (dialer.clone(), address.clone());
            async move {
                let (host, port) = address.host_and_port();
                dialer.connect_tcp(host, port).await.map(TokioIo::new)
            }
        });
        Ok(endpoint.connect_with_connector(dial).await?)
    }
}
