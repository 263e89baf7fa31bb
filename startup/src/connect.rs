//! Reaching whichever replica of the control plane can answer.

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
/// An address has this long to itself before the next is tried beside it.
const HEAD_START: Duration = Duration::from_millis(200);

/// A gRPC endpoint whose calls carry rayfleet's `User-Agent`.
pub fn endpoint(url: String) -> Result<Endpoint, tonic::transport::Error> {
    Endpoint::from_shared(url)?.user_agent(USER_AGENT)
}

impl Credentials {
    pub async fn connect(&self) -> Result<Channel> {
        to_any(&self.addresses, |endpoint| endpoint.tls_config(self.client_tls(SERVER_NAME))).await
    }

    /// Never through a proxy, for a replica that calls itself.
    pub async fn connect_directly(&self, address: SocketAddr) -> Result<Channel> {
        let endpoint = endpoint(format!("https://{address}"))?.tls_config(self.client_tls(SERVER_NAME))?;
        Ok(timeout(CONNECT_TIMEOUT, endpoint.connect()).await??)
    }
}

/// Without a client certificate, to a control plane whose CA has the given fingerprint.
pub async fn pinned(addresses: &[String], pin: &str) -> Result<Channel> {
    let (tls, verifier) = (ClientTlsConfig::new().domain_name(SERVER_NAME), Arc::new(PinnedAuthority::new(pin)));
    to_any(addresses, |endpoint| endpoint.tls_config_with_verifier(tls.clone(), verifier.clone())).await
}

/// Through `$HTTPS_PROXY`, unless `$NO_PROXY` names the host or it is loopback.
pub async fn dial(target: Uri) -> Result<TokioIo<TcpStream>> {
    let mut direct = HttpConnector::new();
    direct.enforce_http(false);
    direct.set_nodelay(true);
    let host = target.host().unwrap_or_default().trim_matches(['[', ']']);
    let is_loopback = host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
    let Some(proxy) = Matcher::from_env().intercept(&target).filter(|_| !is_loopback) else {
        return Ok(direct.oneshot(target).await?);
    };
    let headers = HeaderMap::from_iter([(header::USER_AGENT, HeaderValue::from_static(USER_AGENT))]);
    let tunnel = Tunnel::new(proxy.uri().clone(), direct).with_headers(headers);
    let tunnel = proxy.basic_auth().cloned().into_iter().fold(tunnel, Tunnel::with_auth);
    tunnel.oneshot(target).await.context("through $HTTPS_PROXY")
}

async fn to_any(
    addresses: &[String],
    secure: impl Fn(Endpoint) -> Result<Endpoint, tonic::transport::Error>,
) -> Result<Channel> {
    let mut attempts = FuturesUnordered::new();
    for (address, turn) in addresses.iter().zip(0..) {
        let endpoint = endpoint(format!("https://{address}")).with_context(|| format!("{address:?}"))?;
        let endpoint = endpoint.http2_keep_alive_interval(KEEP_ALIVE_INTERVAL).keep_alive_timeout(KEEP_ALIVE_TIMEOUT);
        attempts.push(attempt(secure(endpoint)?, HEAD_START * turn, addresses.len() > 1));
    }
    let mut outcome = Err(anyhow!("no address of the control plane is known"));
    while let Some(next) = attempts.next().await {
        match next {
            Ok((channel, true)) => return Ok(channel),
            // A replica that has no leader at least says why.
            next if outcome.is_err() => outcome = next.map(|(channel, _)| channel),
            _ => {}
        }
    }
    outcome
}

/// With whether it can answer.
async fn attempt(endpoint: Endpoint, delay: Duration, has_rivals: bool) -> Result<(Channel, bool)> {
    sleep(delay).await;
    let connect = async {
        let channel = endpoint.connect_with_connector(service_fn(dial)).await?;
        let answers =
            !has_rivals || HealthClient::new(channel.clone()).check(HealthCheckRequest::default()).await.is_ok();
        anyhow::Ok((channel, answers))
    };
    let outcome = timeout(CONNECT_TIMEOUT, connect).await.map_err(|_| anyhow!("no answer in {CONNECT_TIMEOUT:?}"));
    outcome.flatten().map_err(|error| explain(error, endpoint.uri()))
}

fn explain(error: Error, uri: &Uri) -> Error {
    let address = uri.authority().map(ToString::to_string).unwrap_or_default();
    // rustls's error comes wrapped in layers that hide its type.
    let cause = describe(&error);
    if ["UnknownIssuer", "BadSignature"].iter().any(|word| cause.contains(word)) {
        return anyhow!(
            "cannot authenticate the control plane at {address}: its certificate is not from this fleet's CA. It is \
             another fleet's, or has lost its store, or the CA was replaced while this was away"
        );
    }
    error.context(format!("cannot reach the control plane at {address}"))
}

/// Adds a token, if there is one, to each call.
#[derive(Clone)]
pub struct Bearer(Option<AsciiMetadataValue>);

impl Bearer {
    pub fn new(token: Option<&str>) -> Result<Self> {
        let header = token.map(|token| format!("Bearer {}", token.trim()).parse()).transpose();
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
