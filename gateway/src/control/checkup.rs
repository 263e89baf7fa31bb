//! What the gateway tells `rayfleet doctor`: its way to each member, and when its certificates expire.

use std::{collections::BTreeMap, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use futures::future::join_all;
use rayfleet_link::Target;
use rayfleet_probe::{Destination, Endpoint, Scheme};
use rayfleet_proto::{CheckupAnswer, CheckupQuestion, MemberPath};
use rayfleet_startup::{certificates, process::describe};
use tokio::time::{Instant, timeout};

use crate::routing::RouteTable;

const PATH_TIMEOUT: Duration = Duration::from_secs(7);

pub struct Checkup {
    pub table: Arc<RouteTable>,
    pub tls_dir: Option<PathBuf>,
    /// A gateway that only publishes needs no way through a member ingress.
    pub serves_requests: bool,
}

impl Checkup {
    pub async fn answer(&self, question: CheckupQuestion) -> CheckupAnswer {
        let mut addresses = self.plain_addresses();
        if self.serves_requests {
            addresses.extend(question.ingresses);
        }
        let paths = addresses
            .into_iter()
            .map(|(member, address)| self.try_path(member, address));
        let mut answer = CheckupAnswer {
            paths: join_all(paths).await,
            ..CheckupAnswer::default()
        };
        match self.tls_dir.as_deref().map(certificates::expiries).transpose() {
            Ok(expiries) => answer.certificates = expiries.unwrap_or_default(),
            Err(error) => answer.errors.push(describe(&error)),
        }
        answer
    }

    /// The address of one copy in each member that has no ingress.
    fn plain_addresses(&self) -> BTreeMap<String, String> {
        let mut addresses = BTreeMap::new();
        for service in self.table.services() {
            for upstream in service.route().backends.iter().map(|backend| &backend.upstream) {
                let address = &upstream.addresses.http;
                if matches!(address.scheme(), Scheme::Http | Scheme::Https) && !upstream.is_asleep() {
                    addresses.insert(upstream.member_name().to_owned(), address.to_string());
                }
            }
        }
        addresses
    }

    async fn try_path(&self, member: String, address: String) -> MemberPath {
        let outcome = timeout(PATH_TIMEOUT, self.round_trip(&member, &address)).await;
        let outcome = outcome.context("no answer").flatten();
        MemberPath {
            member,
            address,
            round_trip_micros: outcome.as_ref().map_or(0, |time| time.as_micros() as u64),
            error: outcome.err().map(|error| describe(&error)).unwrap_or_default(),
        }
    }

    async fn round_trip(&self, member: &str, address: &str) -> Result<Duration> {
        let target = Target::Agent;
        let endpoint = Endpoint::new(
            self.table.dialer.clone(),
            address.parse()?,
            Destination { member, target },
        );
        // The first connection may include a lookup, and the handshake of a link.
        endpoint.open().await?;
        let began = Instant::now();
        endpoint.open().await?;
        Ok(began.elapsed())
    }
}
