//! Tells when a RayCluster that no Service selects has finished its requests, from Ray's metrics.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result};
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1::Pod;
use kube::Client;
use tokio::time::{Instant, timeout};

use super::dashboard::{Dashboard, Target};
use crate::{
    kubernetes::pods,
    ray::{cluster::METRICS_PORT, token},
};

/// Ray's processes report their metrics every 10 s, so an idle stretch of this length holds at least two reports of each.
pub const IDLE_NEEDED: Duration = Duration::from_secs(25);
const SAMPLE_PERIOD: Duration = Duration::from_secs(3);
const SAMPLE_TIMEOUT: Duration = Duration::from_secs(5);
const PARALLEL_SCRAPES: usize = 8;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Traffic {
    pub ongoing: f64,
    /// A connection that is kept alive stays with its pod after a switch, and goes on raising this.
    pub finished: f64,
}

#[derive(Default)]
pub struct Drain {
    token: Option<Option<String>>,
    sampled: Option<Instant>,
    /// Since when nothing has been ongoing, and how many had finished by then.
    idle: Option<(Instant, f64)>,
}

impl Drain {
    /// A RayCluster whose metrics cannot be had counts as busy.
    pub async fn is_done(&mut self, client: &Client, dashboard: &Dashboard, all: &[Arc<Pod>]) -> bool {
        if !all.iter().any(|pod| pods::is_ready(pod)) {
            return true;
        }
        if self.sampled.is_none_or(|at| at.elapsed() >= SAMPLE_PERIOD) {
            let sample = timeout(SAMPLE_TIMEOUT, self.sample(client, dashboard, all)).await;
            let now = *self.sampled.insert(Instant::now());
            self.record(sample.ok().and_then(Result::ok), now);
        }
        self.has_been_idle()
    }

    pub fn record(&mut self, traffic: Option<Traffic>, now: Instant) {
        let finished = traffic
            .filter(|traffic| traffic.ongoing == 0.0)
            .map(|traffic| traffic.finished);
        self.idle = finished.map(|finished| {
            self.idle
                .filter(|(_, before)| *before == finished)
                .unwrap_or((now, finished))
        });
        self.sampled = Some(now);
    }

    pub fn has_been_idle(&self) -> bool {
        self.idle
            .zip(self.sampled)
            .is_some_and(|((since, _), sampled)| sampled - since >= IDLE_NEEDED)
    }

    async fn sample(&mut self, client: &Client, dashboard: &Dashboard, all: &[Arc<Pod>]) -> Result<Traffic> {
        if self.token.is_none() {
            self.token = Some(token::read(client, pods::head(all).context("there is no head")?).await?);
        }
        let token = self.token.as_ref().and_then(Option::as_deref);
        let scrape = async |pod: Arc<Pod>| {
            let target = Target::new(&pod, pods::port(&pod, "metrics").unwrap_or(METRICS_PORT), token)?;
            read_traffic(&String::from_utf8_lossy(&dashboard.get(&target, "/metrics").await?)).context("no metrics")
        };
        // A worker without a proxy is never ready, and its replicas serve all the same. Other unready pods may be dead.
        let scrape_any = async |pod: Arc<Pod>| {
            if pods::is_ready(&pod) {
                return scrape(pod).await;
            }
            let traffic = timeout(SAMPLE_TIMEOUT / 2, scrape(pod)).await;
            Ok(traffic.ok().and_then(Result::ok).unwrap_or_default())
        };
        let running = all.iter().filter(|pod| pods::is_ready(pod) || pods::runs_ray(pod));
        let scrapes: Vec<_> = running.cloned().map(scrape_any).collect();
        let each: Vec<_> = stream::iter(scrapes)
            .buffer_unordered(PARALLEL_SCRAPES)
            .try_collect()
            .await?;
        Ok(Traffic {
            ongoing: each.iter().map(|it| it.ongoing).sum(),
            finished: each.iter().map(|it| it.finished).sum(),
        })
    }
}

/// `None` if the page holds none of Ray's metrics.
pub fn read_traffic(page: &str) -> Option<Traffic> {
    let mut traffic = None;
    for (series, value) in page
        .lines()
        .filter(|line| line.starts_with("ray_"))
        .filter_map(|line| line.rsplit_once(' '))
    {
        let traffic: &mut Traffic = traffic.get_or_insert_default();
        let is_check = series.contains("route=\"/-/") || series.contains("RayServeAPIService");
        let total = match series.split('{').next().unwrap_or_default() {
            // A proxy sets its gauge only when it changes, and Ray drops it 20 s later. A replica keeps setting its own.
            "ray_serve_num_ongoing_http_requests"
            | "ray_serve_num_ongoing_grpc_requests"
            | "ray_serve_replica_processing_queries" => &mut traffic.ongoing,
            "ray_serve_num_http_requests_total" | "ray_serve_num_grpc_requests_total" if !is_check => {
                &mut traffic.finished
            }
            _ => continue,
        };
        *total += value.parse::<f64>().unwrap_or(0.0);
    }
    traffic
}
