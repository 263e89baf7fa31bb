//! The two listeners that every replica serves, whether or not it leads.

mod health_checks;
mod readiness;
mod wake;

use std::{net::SocketAddr, sync::Arc};

use anyhow::Result;
use rayfleet_startup::listen::bind;
use tokio::net::TcpListener;

use self::readiness::Readiness;
use crate::serve::ServeMonitors;

pub async fn serve(monitors: Arc<ServeMonitors>, ready: Option<SocketAddr>, wake: Option<SocketAddr>) -> Result<()> {
    let readiness = Arc::new(Readiness::new(monitors));
    if let Some(address) = ready {
        tokio::spawn(health_checks::serve(bind(address).await?, readiness.clone()));
    }
    match wake {
        Some(address) => wake::serve(bind(address).await?, readiness).await,
        None => Ok(()),
    }
}

/// For an ingress in this process.
pub async fn serve_wake(monitors: Arc<ServeMonitors>, listener: TcpListener) -> Result<()> {
    wake::serve(listener, Arc::new(Readiness::new(monitors))).await
}
