//! Connects to whichever replica of the control plane is healthy.

use std::{
    net::{IpAddr, SocketAddr},
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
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
    time::{Instant, sleep, timeout},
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
const MAX_DOUBLINGS: u32 = 3;
/// The delay between starting to connect to one address and to the next, as in Happy Eyeballs.
const STAGGER: Duration = Duration::from_millis(200);

/// The time limit for a connection with its handshake, which doubles each time that it runs out.
///
/// When thousands reconnect at once, every handshake is slow. If all of them gave up and began again, none would finish.
#[derive(Default)]
pub(crate) struct Patience {
    doublings: AtomicU32,
}

impl Patience {
    fn limit(&self) -> Duration {
        CONNECT_TIMEOUT * (1 << self.doublings.load(Ordering::Relaxed))
    }

    fn double(&self) {
        let doublings = self.doublings.load(Ordering::Relaxed) + 1;
        self.doublings.store(doublings.min(MAX_DOUBLINGS), Ordering::Relaxed);
    }

    pub fn reset(&self) {
        self.doublings.store(0, Ordering::Relaxed);
    }
}

/// A gRPC endpoint whose calls carry rayfleet's `User-Agent`.
pub fn endpoint(url: String) -> Result<Endpoint, tonic::transport::Error> {
    Endpoint::from_shared(url)?.user_agent(USER_AGENT)
}

impl Credentials {
    pub async fn connect(&self) -> Result<Channel> {
        self.connect_with(&Patience::default()).await
    }

    pub(crate) async fn connect_with(&self, patience: &Patience) -> Result<Channel> {
        connect_to_any(&self.addresses, patience, |endpoint| {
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
    connect_to_any(addresses, &Patience::default(), |endpoint| {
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
    patience: &Patience,
    configure_tls: impl Fn(Endpoint) -> Result<Endpoint, tonic::transport::Error>,
) -> Result<Channel> {
    let (started, limit) = (Instant::now(), patience.limit());
    let mut attempts = FuturesUnordered::new();
    for (address, index) in addresses.iter().zip(0..) {
        let endpoint = endpoint(format!("https://{address}")).with_context(|| format!("{address:?}"))?;
        let endpoint = endpoint
            .http2_keep_alive_interval(KEEP_ALIVE_INTERVAL)
            .keep_alive_timeout(KEEP_ALIVE_TIMEOUT);
        attempts.push(attempt(
            configure_tls(endpoint)?,
            STAGGER * index,
            limit,
            addresses.len() > 1,
        ));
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
    if outcome.is_err() && started.elapsed() >= limit {
        patience.double();
    }
    outcome
}

struct Connected {
    channel: Channel,
    /// False only if a health check was made and failed.
    is_healthy: bool,
}

/// Connects to one replica after `delay`.
async fn attempt(endpoint: Endpoint, delay: Duration, limit: Duration, check_health: bool) -> Result<Connected> {
    sleep(delay).await;
    // A kernel accepts a connection however busy its program is, so more patience would only prolong an outage.
    let dial_promptly = |target| async {
        let dialled = timeout(CONNECT_TIMEOUT, dial(target)).await;
        dialled.map_err(|_| anyhow!("no answer in {CONNECT_TIMEOUT:?}"))?
    };
    let connect = async {
        let channel = endpoint.connect_with_connector(service_fn(dial_promptly)).await?;
        let is_healthy = !check_health
            || HealthClient::new(channel.clone())
                .check(HealthCheckRequest::default())
                .await
                .is_ok();
        anyhow::Ok(Connected { channel, is_healthy })
    };
    let outcome = timeout(limit, connect)
        .await
        .map_err(|_| anyhow!("no answer in {limit:?}"));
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

#[cfg(test)]
mod tests {
    use tokio::net::TcpListener;

    use super::*;

    #[tokio::test]
    async fn a_handshake_that_runs_out_of_time_gets_longer_at_the_next_try_and_a_refusal_does_not() {
        let overloaded = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (addresses, patience) = ([overloaded.local_addr().unwrap().to_string()], Patience::default());
        let tls = ClientTlsConfig::new().domain_name(SERVER_NAME);
        let connect = async || {
            let outcome = connect_to_any(&addresses, &patience, |endpoint| endpoint.tls_config(tls.clone())).await;
            describe(&outcome.unwrap_err())
        };
        assert!(connect().await.ends_with("no answer in 3s"));
        assert!(connect().await.ends_with("no answer in 6s"));

        drop(overloaded);
        assert!(connect().await.contains("refused"));
        assert_eq!(patience.limit(), Duration::from_secs(12));
    }
}
