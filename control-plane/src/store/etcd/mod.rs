//! The store in etcd, which several replicas share. Under its prefix are:
//!
//! - `leader`: the leader's address, with its lease;
//! - `revision`: the store's own counter, since etcd's counts other users' writes too;
//! - `records/KEY`;
//! - `journal/REVISION/PART`: a transaction that is too large for etcd, until it has been spread over the records.

mod compaction;
mod election;
mod pages;
mod transactions;

use std::{
    fs,
    ops::Range,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use clap::Args;
pub use election::LeaderLease;
use etcd_client::{Certificate, Client, ConnectOptions, GetOptions, GetResponse, Identity, KeyValue, TlsOptions};
use pages::{PAGE_KEYS, Pages};
use parking_lot::Mutex;
use rayfleet_startup::process::describe;
use tokio::time::timeout;
use tonic::Code;

use super::Error;

/// The time limit of a small request to one endpoint. Two fit well within the leader's lease.
const SHORT_TIMEOUT: Duration = Duration::from_millis(1500);
/// The time limit of a request that moves records, and so may wait for a disk.
const LONG_TIMEOUT: Duration = Duration::from_secs(4);
const MAX_PAGE_BYTES: usize = 160 << 20;
const READ_ATTEMPTS: usize = 3;

#[derive(Args)]
pub struct EtcdOptions {
    /// Keep the store in this etcd, which any number of replicas may share
    #[arg(long, value_name = "URL,...", value_delimiter = ',')]
    etcd: Vec<String>,
    /// All of the fleet's keys start with this
    #[arg(long, value_name = "PREFIX", default_value = "/rayfleet/")]
    etcd_prefix: String,
    /// The CA of etcd's certificates, in PEM
    #[arg(long, value_name = "FILE", requires = "etcd")]
    etcd_ca: Option<PathBuf>,
    /// A client certificate for etcd, in PEM
    #[arg(long, value_name = "FILE", requires_all = ["etcd_ca", "etcd_key"])]
    etcd_cert: Option<PathBuf>,
    /// The key of --etcd-cert, in PEM
    #[arg(long, value_name = "FILE", requires = "etcd_cert")]
    etcd_key: Option<PathBuf>,
    /// The user to sign in to etcd as
    #[arg(long, value_name = "NAME", requires_all = ["etcd", "etcd_password_file"])]
    etcd_user: Option<String>,
    /// A file with that user's password
    #[arg(long, value_name = "FILE", requires = "etcd_user")]
    etcd_password_file: Option<PathBuf>,
}

pub struct Etcd {
    /// A client for each, since etcd-client's balancer goes on using an endpoint whose packets vanish.
    endpoints: Vec<(String, Mutex<Option<Client>>)>,
    /// The index of the endpoint that answered last.
    preferred: AtomicUsize,
    options: ConnectOptions,
    prefix: String,
    history: compaction::History,
}

impl EtcdOptions {
    pub fn client(&self) -> Result<Option<Arc<Etcd>>> {
        let read = |path: &PathBuf| fs::read_to_string(path).with_context(|| format!("reading {}", path.display()));
        // So that a member which is cut off from the others refuses at once.
        let mut options = ConnectOptions::new()
            .with_require_leader(true)
            .with_auto_token_refresh(true);
        let scheme = if self.etcd_ca.is_some() { "https://" } else { "http://" };
        for url in &self.etcd {
            ensure!(!url.contains('@'), "--etcd: give a user in --etcd-user, not in a URL");
            ensure!(
                url.starts_with(scheme),
                "--etcd {url}: expected https://HOST:PORT with --etcd-ca, or http://HOST:PORT"
            );
        }
        if let Some(authority) = &self.etcd_ca {
            let mut tls = TlsOptions::new().ca_certificate(Certificate::from_pem(read(authority)?));
            if let (Some(certificate), Some(key)) = (&self.etcd_cert, &self.etcd_key) {
                tls = tls.identity(Identity::from_pem(read(certificate)?, read(key)?));
            }
            options = options.with_tls(tls);
        }
        if let (Some(user), Some(password)) = (&self.etcd_user, &self.etcd_password_file) {
            options = options.with_user(user, read(password)?.trim());
        }
        let endpoints = self.etcd.iter().map(|url| (url.clone(), Mutex::default())).collect();
        let etcd = Etcd {
            endpoints,
            preferred: AtomicUsize::new(0),
            options,
            prefix: self.etcd_prefix.clone(),
            history: Default::default(),
        };
        Ok((!self.etcd.is_empty()).then(|| Arc::new(etcd)))
    }
}

impl Etcd {
    fn key(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    /// Tries each endpoint once, so `request` must be safe to repeat.
    async fn request<T, F>(&self, limit: Duration, request: impl Fn(Client) -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<T, etcd_client::Error>>,
    {
        let first = self.preferred.load(Ordering::Relaxed);
        let mut causes = Vec::new();
        for index in (first..self.endpoints.len()).chain(0..first) {
            let (url, kept) = &self.endpoints[index];
            let known = kept.lock().clone();
            let attempt = async {
                let client = match known {
                    Some(client) => client,
                    None => Client::connect([url], Some(self.options.clone())).await?,
                };
                request(client.clone()).await.inspect(|_| *kept.lock() = Some(client))
            };
            let cause = match timeout(limit, attempt).await {
                Ok(Ok(answer)) => {
                    self.preferred.store(index, Ordering::Relaxed);
                    return Ok(answer);
                }
                Ok(Err(etcd_client::Error::GRpcStatus(status))) => describe(&status.into()),
                Ok(Err(error)) => error.to_string(),
                Err(_) => format!("no answer in {limit:?}"),
            };
            kept.lock().take();
            causes.push(format!("{url}: {cause}"));
        }
        causes.sort();
        Err(Error::Failed(format!(
            "no member of etcd could do it; it may have lost its quorum ({})",
            causes.join("; ")
        )))
    }

    async fn get(&self, name: &str) -> Result<Option<KeyValue>, Error> {
        let key = &self.key(name);
        self.request(SHORT_TIMEOUT, |mut client| async move {
            Ok(client.get(&**key, None).await?.take_kvs().pop())
        })
        .await
    }

    pub async fn record(&self, key: &str) -> Result<Option<Vec<u8>>, Error> {
        Ok(self
            .get(&format!("records/{key}"))
            .await?
            .map(|pair| pair.into_key_value().1))
    }

    /// Everything under `folder` at one moment, in the order of its keys, which lose the fleet's prefix.
    async fn list(&self, folder: &str) -> Result<Vec<(String, Vec<u8>)>, Error> {
        'attempts: for _ in 0..READ_ATTEMPTS {
            let mut found = Vec::new();
            let mut next = Some(Pages::under(&self.key(folder)));
            let mut revision = 0;
            while let Some(pages) = next {
                let Some(mut page) = self.page(&pages.range(), revision).await? else {
                    continue 'attempts;
                };
                if revision == 0 {
                    revision = page.header().map_or(0, |header| header.revision());
                }
                next = pages.after(&page.kvs().iter().map(KeyValue::key).collect::<Vec<_>>(), page.more());
                for (key, value) in page.take_kvs().into_iter().map(KeyValue::into_key_value) {
                    found.push((String::from_utf8_lossy(&key[self.prefix.len()..]).into_owned(), value));
                }
            }
            return Ok(found);
        }
        Err(Error::Failed(
            "etcd compacts its history faster than the store can be read".into(),
        ))
    }

    /// `None` if that revision has been compacted away.
    async fn page(&self, range: &Range<Vec<u8>>, revision: i64) -> Result<Option<GetResponse>, Error> {
        let options = &GetOptions::new()
            .with_range(&*range.end)
            .with_limit(PAGE_KEYS.into())
            .with_revision(revision);
        self.request(LONG_TIMEOUT, |client| async move {
            let mut client = client.kv_client().max_decoding_message_size(MAX_PAGE_BYTES);
            match client.get(&*range.start, Some(options.clone())).await {
                Err(etcd_client::Error::GRpcStatus(status)) if status.code() == Code::OutOfRange => Ok(None),
                answer => answer.map(Some),
            }
        })
        .await
    }
}
