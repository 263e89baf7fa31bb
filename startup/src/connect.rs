//! Connects to whichever replica of the control plane is healthy.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Error, Result, anyhow};
use futures::{StreamExt, stream::FuturesUnordered};
use http::{HeaderMap, HeaderValue, Uri, header};
use hyper_util::{
    client::{
        legacy::connect::{HttpConnector, proxy::Tunnel},
        proxy::matcher::Matcher,
    },
    rt::TokioIo,
};
use tokio::{
    net::TcpStream,
    time::{sleep, timeout},
};
use tonic::{
    Request, Status,
    metadata::AsciiMetadataValue,
    service::Interceptor,
    transport::{Channel, ClientTlsConfig, Endpoint},
};
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};
use tower::{ServiceExt, service_fn};

use crate::{
    USER_AGENT,
    pin::PinnedAuthority,
    process::describe,
    tls::{Credentials, KEEP_ALIVE_INTERVAL, KEEP_ALIVE_TIMEOUT, SERVER_NAME},
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// The delay between starting to connect to one address and to the next, as in Happy Eyeballs.
const STAGGER: Duration = Duration::from_millis(200);

/// A gRPC endpoint whose calls carry rayfleet's `User-Agent`.
pub fn endpoint(url: String) -> Result<Endpoint, tonic::transport::Error> {
    Endpoint::from_shared(url)?.user_agent(USER_AGENT)
}

impl Credentials {
    pub async fn connect(&self) -> Result<Channel> {
        connect_to_any(&self.addresses, |endpoint| {
            endpoint.tls_config(self.client_tls(SERVER_NAME))
        })
        .await
    }

    /// Connects without a proxy, for a replica that calls itself.
    pub async fn connect_directly(&self, address: SocketAddr) -> Result<Channel> {
        let endpoint = endpoint(format!("https://{address}"))?.tls_config(self.client_tls(SERVER_NAME))?;
        Ok(timeout(CONNECT_TIMEOUT, endpoint.connect()).await??)
    }
}

/// Connects without a client certificate, to a control plane whose CA has the fingerprint `pin`.
pub async fn pinned(addresses: &[String], pin: &str) -> Result<Channel> {
    let tls = ClientTlsConfig::new().domain_name(SERVER_NAME);
    let verifier = Arc::new(PinnedAuthority::new(pin));
    connect_to_any(addresses, |endpoint| {
        endpoint.tls_config_with_verifier(tls.clone(), verifier.clone())
    })
    .await
}

/// Opens a TCP connection, through `$HTTPS_PROXY` unless the host is loopback or `$NO_PROXY` names it.
pub async fn dial(target: Uri) -> Result<TokioIo<TcpStream>> {
    let mut direct = HttpConnector::new();
    direct.enforce_http(false);
    direct.set_nodelay(true);
    let host = target.host().unwrap_or_default().trim_matches(['[', ']']);
    let is_loopback = host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
    let proxy = if is_loopback {
        None
    } else {
        Matcher::from_env().intercept(&target)
    };
    let Some(proxy) = proxy else {
        return Ok(direct.oneshot(target).await?);
    };
    let headers = HeaderMap::from_iter([(header::USER_AGENT, HeaderValue::from_static(USER_AGENT))]);
    let tunnel = Tunnel::new(proxy.uri().clone(), direct).with_headers(headers);
    let tunnel = proxy.basic_auth().cloned().into_iter().fold(tunnel, Tunnel::with_auth);
    tunnel.oneshot(target).await.context("through $HTTPS_PROXY")
}

async fn connect_to_any(
    addresses: &[String],
    configure_tls: impl Fn(Endpoint) -> Result<Endpoint, tonic::transport::Error>,
) -> Result<Channel> {
    let mut attempts = FuturesUnordered::new();
    for (address, index) in addresses.iter().zip(0..) {
        let endpoint = endpoint(format!("https://{address}")).with_context(|| format!("{address:?}"))?;
        let endpoint = endpoint
            .http2_keep_alive_interval(KEEP_ALIVE_INTERVAL)
            .keep_alive_timeout(KEEP_ALIVE_TIMEOUT);
        attempts.push(attempt(configure_tls(endpoint)?, STAGGER * index, addresses.len() > 1));
    }
    let mut outcome = Err(anyhow!("no address of the control plane is known"));
    while let Some(next) = attempts.next().await {
        match next {
            Ok(Connected {
                channel,
                is_healthy: true,
            }) => return Ok(channel),
            // An unhealthy replica is better than none, since its errors say why it has no leader.
            next if outcome.is_err() => outcome = next.map(|connected| connected.channel),
            _ => {}
        }
    }
    outcome
}

struct Connected {
    channel: Channel,
    /// False only if a health check was made and failed.
    is_healthy: bool,
}

/// Connects to one replica after `delay`.
async fn attempt(endpoint: Endpoint, delay: Duration, check_health: bool) -> Result<Connected> {
    sleep(delay).await;
    let connect = async {
        let channel = endpoint.connect_with_connector(service_fn(dial)).await?;
        let is_healthy = !check_health
            || HealthClient::new(channel.clone())
                .check(HealthCheckRequest::default())
                .await
                .is_ok();
        anyhow::Ok(Connected { channel, is_healthy })
    };
    let outcome = timeout(CONNECT_TIMEOUT, connect)
        .await
        .map_err(|_| anyhow!("no answer in {CONNECT_TIMEOUT:?}"));
    outcome.flatten().map_err(|error| connect_error(error, endpoint.uri()))
}

fn connect_error(error: Error, uri: &Uri) -> Error {
    let address = uri.authority().map(ToString::to_string).unwrap_or_default();
    // rustls's error comes wrapped in layers that hide its type.
    let cause = describe(&error);
    if ["UnknownIssuer", "BadSignature"]
        .iter()
        .any(|word| cause.contains(word))
    {
        return anyhow!(
            "cannot authenticate the control plane at {address}: its certificate is not from this fleet's CA. It is \
             another fleet's, or has lost its store, or the CA was replaced while this was away"
        );
    }
    error.context(format!("cannot reach the control plane at {address}"))
}

/// An interceptor that adds the bearer token, if there is one, to each call.
#[derive(Clone)]
pub struct Bearer(Option<AsciiMetadataValue>);

impl Bearer {
    pub fn new(token: Option<&str>) -> Result<Self> {
        let header = token
            .map(|token| format!("Bearer {}", token.trim()).parse())
            .transpose();
        Ok(Self(header.context("the token has characters that no token has")?))
    }
}

impl Interceptor for Bearer {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        if let Some(header) = self.0.clone() {
            request.metadata_mut().insert("authorization", header);
        }
        Ok(request)
    }
}
