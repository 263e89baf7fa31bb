//! From a client's request to its response. This is the one module that joins the others on the request path.

mod attempts;
mod dispatch;
mod engine_check;
mod hints;
mod local_reply;
mod race;
mod scrape;
pub mod snapshot;
mod token_stream;
mod websocket;

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicU64, Ordering},
};

use clap::Args;
use http::{Method, Request, Response, StatusCode, request::Parts};
use http_body_util::BodyExt;
use hyper::{body::Incoming, upgrade::OnUpgrade};
use rayfleet_reasons::gateway::GatewayError;
use rayfleet_startup::metrics::MetricsSource;
use tokio::time::Instant;

use self::{dispatch::dispatch, token_stream::TokenStream, websocket::Tunnel};
use crate::{
    balance::Locality,
    listener::{self, Client, Handler, Listener, ListenerOptions},
    memory::Memory,
    message::{Body, ForwardedRequest, Hints, RequestBody, RequestKind, full_body, headers},
    metrics::ErrorCounts,
    routing::{self, Destination, Models, Route, RouteTable, Service},
    wake::Waker,
};

const READY_PATH: &str = "/-/rayfleet/ready";

#[derive(Args)]
#[group(skip)]
pub struct ProxyOptions {
    /// Favour the copies in members whose label topology.kubernetes.io/region has this value
    #[arg(long)]
    region: Option<String>,
    /// With this many of this replica's requests in flight on each of those, other regions share the load
    #[arg(long, value_name = "REQUESTS", default_value = "100", requires = "region")]
    spill_above: usize,
    /// For all the requests that wait, and all the bodies that are kept for sending again. Each service has a share
    #[arg(long, value_name = "MIB", default_value = "256", value_parser = clap::value_parser!(u32).range(1..=1 << 20))]
    memory_limit: u32,
    /// A larger request body streams through once, and a larger response reaches the client before it has ended
    #[arg(long, value_name = "MIB", default_value = "8")]
    replay_limit: u16,
}

impl ProxyOptions {
    fn replay_bytes(&self) -> usize {
        usize::from(self.replay_limit) << 20
    }

    /// `None` if the gateway has no region, or must not favour it on this route.
    pub fn locality(&self, route: &Route) -> Option<Locality<'_>> {
        if route.config.binding_weights {
            return None;
        }
        Some(Locality {
            region: self.region.as_deref()?,
            spill_above: self.spill_above,
        })
    }
}

pub struct Proxy {
    pub options: ProxyOptions,
    pub memory: Arc<Memory>,
    /// Counts the responses that ended in an error after they had begun to reach the client.
    pub cut_streams: Arc<AtomicU64>,
    table: Arc<RouteTable>,
    waker: Arc<Waker>,
    errors: ErrorCounts,
    /// The members that were expected to dial in at the start have done so, or have had their time.
    has_warmed_up: AtomicBool,
    is_terminating: AtomicBool,
}

impl Proxy {
    pub fn new(table: Arc<RouteTable>, options: ProxyOptions) -> Self {
        Self {
            memory: Memory::new((options.memory_limit as usize) << 20),
            options,
            cut_streams: Arc::default(),
            waker: Arc::new(Waker {
                dialer: table.dialer.clone(),
            }),
            table,
            errors: ErrorCounts::default(),
            has_warmed_up: AtomicBool::new(false),
            is_terminating: AtomicBool::new(false),
        }
    }

    /// Serves until `terminated` resolves, then turns unready and drains.
    pub async fn serve(
        self: Arc<Self>,
        listeners: Vec<Listener>,
        options: ListenerOptions,
        terminated: impl Future<Output = ()>,
    ) {
        let turned_unready = async {
            terminated.await;
            self.is_terminating.store(true, Ordering::Relaxed);
        };
        tokio::select! {
            () = listener::serve(listeners, self.clone(), options, turned_unready) => {}
            never = self.table.clean_up_forever() => match never {},
            never = engine_check::check_forever(&self) => match never {},
        }
    }

    async fn forward(
        self: &Arc<Self>,
        Destination { services, authority }: &Destination,
        mut head: Parts,
        body: Incoming,
        kind: RequestKind,
        client: Arc<Client>,
    ) -> Result<Response<Body>, GatewayError> {
        let models = self.admit(services, &head)?;
        routing::remove_client_key(&mut head.headers);
        if let Some(list) = models.as_ref().and_then(|models| models.list_for(&head)) {
            return Ok(local_reply::json(&list));
        }
        // On a shared host, a body's memory is charged before its service is known.
        let mut service = models.as_ref().map_or(&services[0], Models::least_loaded);
        let arrived = Instant::now();
        let mut body_memory = self.memory.reservation(&service.memory);
        let body = RequestBody::read(body, kind, self.options.replay_bytes(), arrived, &mut body_memory)
            .await
            .map_err(|_| GatewayError::IncompleteBody)?;
        if let Some(models) = &models {
            service = models.choose(&head, &body)?;
            body_memory.move_to(&service.memory);
        }
        headers::rewrite_request(&mut head, kind);
        let forwarding = Some(client.hop.forward(&mut head, authority));
        let metrics = service.metrics.get_or_init(Default::default);
        if body.lacked_memory {
            metrics.unbuffered.fetch_add(1, Ordering::Relaxed);
        }
        let client_upgrade = head.extensions.remove::<OnUpgrade>();
        let mut request = ForwardedRequest {
            head,
            forwarding,
            kind,
            body,
            hints: Hints::default(),
        };
        let streamed_call = hints::read(&mut request, &service.route().config);
        let mut request = Arc::new(request);
        let stream = streamed_call
            .and_then(|call| TokenStream::prepare(call, &mut request, &service.route(), arrived, &mut body_memory));

        let outcome = dispatch(self, service, &request, arrived).await;
        match &outcome {
            Ok(response) => {
                let was_resent = response.headers().contains_key(headers::DELIVERIES);
                metrics.record(response.status(), was_resent, arrived.elapsed());
            }
            Err(error) => metrics.record(local_reply::status(*error), false, arrived.elapsed()),
        }
        self.table.changes.mark_active(service);
        let response = outcome?;
        // An attempt returns this status only for a WebSocket.
        if response.status() == StatusCode::SWITCHING_PROTOCOLS
            && let Some(client_upgrade) = client_upgrade
        {
            let silence_limit = service.route().silence_limit();
            let tunnel = Tunnel {
                client,
                client_upgrade,
                silence_limit,
                cut_streams: self.cut_streams.clone(),
            };
            return Ok(tunnel.start(response));
        }
        match stream {
            Some(stream) if token_stream::is_readable(&response) => {
                Ok(stream.relay(response, self.clone(), service.clone()))
            }
            _ => Ok(response.map(BodyExt::boxed_unsync)),
        }
    }

    /// Checks the client's key. Returns `None` unless several services share the host.
    fn admit<'a>(&self, services: &'a [Arc<Service>], head: &Parts) -> Result<Option<Models<'a>>, GatewayError> {
        let [service] = services else {
            return Models::admit(services, &self.table.access(), &head.headers).map(Some);
        };
        if service.route().config.needs_key {
            self.table.access().admit(&service.name, &head.headers)?;
        }
        Ok(None)
    }

    fn refuse(&self, error: GatewayError, kind: RequestKind, service: Option<&Service>) -> Response<Body> {
        self.errors.record(error);
        let speaks_open_ai = service.is_some_and(|service| service.route().config.open_ai.is_some());
        local_reply::error(error, kind, speaks_open_ai)
    }
}

impl Handler for Proxy {
    async fn handle(self: &Arc<Self>, request: Request<Incoming>, client: Arc<Client>) -> Response<Body> {
        let (head, body) = request.into_parts();
        let kind = RequestKind::of(&head);
        let is_head_request = head.method == Method::HEAD;
        let mut reply = if head.uri.path() == READY_PATH {
            local_reply::readiness(self.is_ready(), self.cut_streams.load(Ordering::Relaxed))
        } else {
            match routing::resolve(&self.table, &head) {
                Ok(destination) => match self.forward(&destination, head, body, kind, client).await {
                    Ok(response) => return response,
                    Err(error) => self.refuse(error, kind, Some(&destination.services[0])),
                },
                Err(error) => self.refuse(error, kind, None),
            }
        };
        // hyper drops the body by itself only in HTTP/1.1.
        if is_head_request {
            *reply.body_mut() = full_body("");
        }
        reply
    }
}
