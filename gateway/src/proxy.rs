//! From a client's request to its response.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    time::Duration,
};

use clap::Args;
use http::{Method, Request, Response, StatusCode, header, request::Parts};
use hyper::{body::Incoming, upgrade::OnUpgrade};
use hyper_util::rt::TokioIo;
use rayfleet_reasons::gateway::GatewayError;
use rayfleet_startup::metrics::Observable;
use tokio::{io::copy_bidirectional, sync::Semaphore, time::Instant};

use crate::{
    body::{self, Body, RequestBody},
    exchange::Exchange,
    headers::{self, Kind},
    metrics::Refusals,
    refusal,
    server::Client,
    table::Table,
    upstream::InFlight,
    wake::Waker,
};

const READY_PATH: &str = "/-/rayfleet/ready";

#[derive(Args)]
#[group(skip)]
pub struct Settings {
    /// Favour the copies in members whose label topology.kubernetes.io/region has this value
    #[arg(long)]
    pub region: Option<String>,
    /// With this many of this replica's requests in flight on each of those, other regions share the load
    #[arg(long, value_name = "REQUESTS", default_value = "100", requires = "region")]
    pub spill_above: usize,
    /// Pass on the X-Forwarded-Host and X-Forwarded-Proto that a proxy in front has set
    #[arg(long)]
    pub behind_proxy: bool,
    /// For all the requests that wait, and all the bodies that are kept for sending again
    #[arg(long, value_name = "MIB", default_value = "256", value_parser = clap::value_parser!(u32).range(1..=1 << 20))]
    pub memory_limit: u32,
    /// A larger request body streams through once
    #[arg(long, value_name = "MIB", default_value = "8")]
    pub replay_limit: u16,
    /// After SIGTERM, go on taking connections for this long while unready
    #[arg(long, value_name = "DURATION", default_value = "0s", value_parser = humantime::parse_duration)]
    pub shutdown_delay: Duration,
    /// Then give the requests in flight this long
    #[arg(long, value_name = "DURATION", default_value = "25s", value_parser = humantime::parse_duration)]
    pub shutdown_limit: Duration,
}

pub struct Proxy {
    pub table: Arc<Table>,
    pub settings: Settings,
    /// One permit for each byte of `memory_limit`.
    pub memory: Arc<Semaphore>,
    pub waker: Option<Arc<Waker>>,
    /// Responses that ended in an error after they had begun to reach the client.
    pub cut_streams: Arc<AtomicU64>,
    pub refusals: Refusals,
    pub is_leaving: AtomicBool,
}

impl Proxy {
    pub fn new(table: Arc<Table>, settings: Settings, waker: Option<Waker>) -> Self {
        let memory = Arc::new(Semaphore::new((settings.memory_limit as usize) << 20));
        Self {
            table,
            settings,
            memory,
            waker: waker.map(Arc::new),
            cut_streams: Arc::default(),
            refusals: Refusals::default(),
            is_leaving: false.into(),
        }
    }

    pub async fn answer(&self, request: Request<Incoming>, client: Arc<Client>) -> Response<Body> {
        let (request, body) = request.into_parts();
        let (kind, is_head) = (Kind::of(&request), request.method == Method::HEAD);
        let own = match request.uri.path() {
            READY_PATH => self.readiness(),
            _ => match self.forward(request, body, kind, client).await {
                Ok(response) => return response,
                Err(error) => {
                    self.refusals.note(error);
                    refusal::into_response(error, kind)
                }
            },
        };
        // hyper drops the body only in HTTP/1.1.
        own.map(|text| if is_head { body::full("") } else { text })
    }

    fn readiness(&self) -> Response<Body> {
        let is_ready = self.is_ready();
        let state = serde_json::json!({"ready": is_ready, "cutStreams": self.cut_streams.load(Ordering::Relaxed)});
        let mut response = Response::new(body::full(format!("{state}\n")));
        *response.status_mut() = if is_ready { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
        response.headers_mut().insert(header::CONTENT_TYPE, header::HeaderValue::from_static("application/json"));
        response
    }

    async fn forward(
        &self,
        mut request: Parts,
        body: Incoming,
        kind: Kind,
        client: Arc<Client>,
    ) -> Result<Response<Body>, GatewayError> {
        headers::check(&request)?;
        let unknown = || if self.table.is_loaded() { GatewayError::UnknownHost } else { GatewayError::NoRouteTable };
        let authority = headers::authority(&request).ok_or_else(unknown)?;
        let service = self.table.find(&headers::route_host(&authority)).ok_or_else(unknown)?;
        let (limit, started) = (usize::from(self.settings.replay_limit) << 20, Instant::now());
        let body =
            RequestBody::read(body, kind, limit, &self.memory).await.map_err(|_| GatewayError::IncompleteBody)?;
        headers::prepare(&mut request, kind, &authority, &client, self.settings.behind_proxy);
        let upgrade = request.extensions.remove::<OnUpgrade>().filter(|_| kind == Kind::WebSocket);

        let outcome = Exchange { proxy: self, service: &service, request, kind, body }.run().await;
        let (status, was_resent) = match &outcome {
            Ok((response, _)) => (response.status(), response.headers().contains_key(headers::DELIVERIES)),
            Err(error) => (refusal::status(*error), false),
        };
        service.traffic.get_or_init(Default::default).note(status, was_resent, started.elapsed());
        let (mut response, in_flight) = outcome?;
        if let Some(ours) = upgrade.filter(|_| response.status() == StatusCode::SWITCHING_PROTOCOLS) {
            let theirs = hyper::upgrade::on(&mut response);
            tokio::spawn(tunnel(
                [ours, theirs],
                in_flight,
                service.route().silence_limit(),
                client,
                self.cut_streams.clone(),
            ));
        }
        Ok(response)
    }
}

async fn tunnel(
    [ours, theirs]: [OnUpgrade; 2],
    in_flight: Arc<InFlight>,
    silence_limit: Duration,
    _client: Arc<Client>,
    cut_streams: Arc<AtomicU64>,
) {
    let Ok((ours, theirs)) = tokio::try_join!(ours, theirs) else { return };
    let (mut ours, mut theirs) = (TokioIo::new(ours), TokioIo::new(theirs));
    tokio::select! {
        _ = copy_bidirectional(&mut ours, &mut theirs) => {}
        _ = in_flight.upstream.clone().fallen_silent(silence_limit) => {
            cut_streams.fetch_add(1, Ordering::Relaxed);
        }
    }
}
