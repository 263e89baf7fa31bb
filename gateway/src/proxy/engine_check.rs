//! Asks each revision's engine to continue a chat answer, before any user's stream depends on that.
//!
//! Each gateway replica does it for itself, so it needs no control plane.

use std::{
    convert::Infallible,
    sync::{Arc, Weak},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use http::{
    Request, StatusCode,
    header::{CONTENT_TYPE, HOST, USER_AGENT},
};
use http_body_util::{BodyExt, Limited};
use rayfleet_openai::check::{self, Reply, Verdict};
use rayfleet_probe::Health;
use rayfleet_proto::Continuation;
use tokio::time::{Instant, sleep, timeout};

use super::{Proxy, dispatch::dispatch, local_reply};
use crate::{
    message::{ForwardedRequest, Hints},
    routing::Service,
};

const SCAN_INTERVAL: Duration = Duration::from_millis(250);
const CHECK_TIMEOUT: Duration = Duration::from_secs(300);
const FIRST_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(600);
const MAX_REPLY_BYTES: usize = 64 << 10;

pub async fn check_forever(proxy: &Arc<Proxy>) -> Infallible {
    loop {
        sleep(SCAN_INTERVAL).await;
        for service in proxy.table.resuming_services() {
            for revision in serving_revisions(&service) {
                if service.engines.begin_check(revision) {
                    tokio::spawn(check_until_known(proxy.clone(), Arc::downgrade(&service), revision));
                }
            }
        }
    }
}

fn serving_revisions(service: &Service) -> Vec<u32> {
    let route = service.route();
    let upstreams = route.backends.iter().map(|backend| &backend.upstream);
    let serving = upstreams.filter(|upstream| upstream.health() == Health::Healthy && !upstream.is_asleep());
    serving
        .map(|upstream| upstream.revision())
        .filter(|revision| *revision != 0)
        .collect()
}

async fn check_until_known(proxy: Arc<Proxy>, service: Weak<Service>, revision: u32) {
    let mut pause = FIRST_PAUSE;
    while let Some(service) = service.upgrade() {
        if !serving_revisions(&service).contains(&revision) {
            return service.engines.forget(revision);
        }
        let outcome = timeout(CHECK_TIMEOUT, check_once(&proxy, &service, revision)).await;
        let continuation = match outcome.context("the engine did not answer").flatten() {
            Ok(Verdict::Continues) => Continuation::Continues,
            Ok(Verdict::StartsAfresh) => Continuation::StartsAfresh,
            Err(cause) => {
                tracing::warn!(service = %service.name, revision, %cause, "cannot tell whether an engine continues answers");
                Continuation::Inconclusive
            }
        };
        service.engines.record(revision, continuation);
        proxy.table.changes.mark_dirty(&service);
        if continuation != Continuation::Inconclusive {
            return;
        }
        drop(service);
        sleep(pause).await;
        pause = LONGEST_PAUSE.min(pause * 2);
    }
}

async fn check_once(proxy: &Proxy, service: &Arc<Service>, revision: u32) -> Result<Verdict> {
    let request = check::first_request(service.route().config.models().first().map(String::as_str));
    let (status, first) = ask(proxy, service, revision, request.clone()).await?;
    ensure!(status.is_success(), "a chat request got {status}");
    let first = first.context("its answer lacks text or usage")?;
    let request = check::second_request(&request, &first).context("its answer has too little text")?;
    let (status, second) = ask(proxy, service, revision, request).await?;
    if matches!(status, StatusCode::BAD_REQUEST | StatusCode::UNPROCESSABLE_ENTITY) {
        return Ok(Verdict::StartsAfresh);
    }
    ensure!(status.is_success(), "a request to continue got {status}");
    Ok(check::judge(
        &first,
        &second.context("its continuation lacks text or usage")?,
    ))
}

async fn ask(
    proxy: &Proxy,
    service: &Arc<Service>,
    revision: u32,
    body: Vec<u8>,
) -> Result<(StatusCode, Option<Reply>)> {
    let api = service.route().config.open_ai.clone().unwrap_or_default();
    let base_path = api.base_paths.first().map_or("/v1", String::as_str);
    let (head, ()) = Request::post(format!("{base_path}/chat/completions"))
        .header(HOST, format!("{}.{}", service.name.name, service.name.namespace))
        .header(CONTENT_TYPE, "application/json")
        .header(USER_AGENT, rayfleet_startup::USER_AGENT)
        .body(())?
        .into_parts();
    let hints = Hints {
        changes_nothing: true,
        revision: Some(revision),
        ..Hints::default()
    };
    let request = Arc::new(ForwardedRequest::new(head, body, hints));
    let response = dispatch(proxy, service, &request, Instant::now()).await;
    let (head, body) = response
        .map_err(|error| anyhow!(local_reply::message(error)))?
        .into_parts();
    let body = Limited::new(body, MAX_REPLY_BYTES).collect().await;
    Ok((
        head.status,
        Reply::parse(&body.map_err(anyhow::Error::from_boxed)?.to_bytes()),
    ))
}
