//! An agent that runs without its chart serves the member ingress itself.

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result};
use k8s_openapi::api::{core::v1::Service, discovery::v1::EndpointSlice};
use kube::Client;
use rayfleet_startup::listen;
use serde_json::{Value, json};
use tokio::{net::UdpSocket, time::sleep};

use super::{exposure::Exposure, listeners};
use crate::{
    ingress::{Drain, Entrance, Ingress, State},
    kubernetes::{INGRESS_SERVICE, Permit, ensure, write},
    serve::ServeMonitors,
};

const RETRY_PERIOD: Duration = Duration::from_secs(5);

pub async fn start(
    monitors: Arc<ServeMonitors>,
    exposure: Arc<Exposure>,
    address: SocketAddr,
    leading: Permit,
    drain: Drain,
) -> Result<()> {
    rlimit::increase_nofile_limit(u64::MAX).context("raising the limit on open files")?;
    let caches = monitors.caches.clone();
    let wake = listen::bind((Ipv4Addr::LOCALHOST, 0).into()).await?;
    let agent = format!("https://{}", wake.local_addr()?).parse()?;
    tokio::spawn(listeners::serve_wake(monitors, wake));

    let mut entrance = Entrance::Tunnels;
    if exposure.has_address() {
        let listener = listen::bind(address).await?;
        let listening = listener.local_addr()?;
        tokio::spawn(publish_while_leading(
            caches.client.clone(),
            exposure,
            listening,
            leading,
        ));
        entrance = Entrance::Listener(listener);
    }
    let state = State::default();
    Ingress::start(state.clone(), entrance, agent, drain)?;
    tokio::spawn(async move { state.follow(&caches.client, &caches.scope).await });
    Ok(())
}

async fn publish_while_leading(client: Client, exposure: Arc<Exposure>, listening: SocketAddr, mut leading: Permit) {
    while leading.wait_for(|is_leading| *is_leading).await.is_ok() {
        match publish(&client, &exposure, listening).await {
            Ok(()) => drop(leading.wait_for(|is_leading| !is_leading).await.is_ok()),
            Err(error) => {
                tracing::warn!(
                    cause = write::explain(&error),
                    "cannot expose the ingress; trying again"
                );
                sleep(RETRY_PERIOD).await;
            }
        }
    }
}

/// The Service has no selector, since this process may not be a pod.
async fn publish(client: &Client, exposure: &Exposure, listening: SocketAddr) -> Result<()> {
    let ip = if listening.ip().is_unspecified() {
        own_ip()
            .await
            .context("finding this machine's address; set --ingress-listen")?
    } else {
        listening.ip()
    };
    let namespace = client.default_namespace();
    apply::<Service>(client, exposure.ingress_service(namespace)).await?;
    let slice = json!({
        "apiVersion": "discovery.k8s.io/v1",
        "kind": "EndpointSlice",
        "metadata": {
            "name": INGRESS_SERVICE,
            "namespace": namespace,
            "labels": {
                "kubernetes.io/service-name": INGRESS_SERVICE,
                "endpointslice.kubernetes.io/managed-by": write::FIELD_MANAGER,
            },
        },
        "addressType": if ip.is_ipv4() { "IPv4" } else { "IPv6" },
        "ports": [{"name": Exposure::INGRESS_PORT_NAME, "port": listening.port(), "protocol": "TCP"}],
        "endpoints": [{"addresses": [ip], "conditions": {"ready": true}}],
    });
    apply::<EndpointSlice>(client, slice).await
}

async fn apply<K: write::Object>(client: &Client, wanted: Value) -> Result<()> {
    let live = ensure::find::<K>(client, None, &ensure::key(&wanted)).await?;
    ensure::apply(client, live, wanted).await.map(drop)
}

/// The address from which this machine reaches the API server. Connecting a UDP socket sends nothing.
async fn own_ip() -> Result<IpAddr> {
    let url = kube::Config::infer().await?.cluster_url;
    let host = url.host().unwrap_or_default().trim_matches(['[', ']']);
    let api_server = tokio::net::lookup_host((host, 443)).await?.next();
    let api_server = api_server.context("the API server has no address")?;
    let socket = UdpSocket::bind(if api_server.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" }).await?;
    socket.connect(api_server).await?;
    Ok(socket.local_addr()?.ip())
}
