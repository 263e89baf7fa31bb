//! One process's life. It leads, follows or waits, one term after another. Whatever goes wrong in a term, the next
//! starts from what is stored.

use std::{convert::Infallible, fs, future::pending, net::SocketAddr, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, Result, bail};
use parking_lot::Mutex;
use rayfleet_probe::Dialer;
use rayfleet_startup::{
    listen,
    metrics::{self, MetricsServer},
    process::{self, describe},
};
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use crate::{
    access::{Authority, Oidc, Seal},
    admin_config,
    api::{Api, Settings},
    door::{Door, Posture},
    fleet,
    gitops::GitOps,
    options::{Backing, Serving, Storage},
    store::{
        self, Changes, Store,
        etcd::{Etcd, Tenure},
        records::{AuthorityRecord, Root},
    },
};

const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(500);
/// How often a follower looks who leads. Unlike a watch, this has no history to lose, and notices a lost quorum.
const FOLLOW_PERIOD: Duration = Duration::from_millis(250);

struct Replica {
    settings: Arc<Settings>,
    door: Arc<Door>,
    dialer: Dialer,
    gitops: Option<GitOps>,
    hosted_in: Option<String>,
    hosts: Vec<String>,
    own_authority: Option<AuthorityRecord>,
    admin_config: PathBuf,
    tenure: Mutex<Option<Arc<Tenure>>>,
}

fn own_authority(options: &Serving, seal: &Seal) -> Result<Option<AuthorityRecord>> {
    let Some((certificate, key)) = options.ca_cert.as_ref().zip(options.ca_key.as_ref()) else { return Ok(None) };
    let read = || AuthorityRecord::supplied(&fs::read_to_string(certificate)?, &fs::read_to_string(key)?, seal);
    read().map(Some).with_context(|| format!("--ca-cert {} and --ca-key {}", certificate.display(), key.display()))
}

pub async fn run(storage: Storage, options: Serving, metrics_listen: Option<SocketAddr>) -> Result<()> {
    let (terminated, seal) = (process::termination()?, storage.seal()?);
    let (own_authority, dialer) = (own_authority(&options, &seal)?, Dialer::new(&options.dial)?);
    let oidc = options.oidc.as_deref().map(Oidc::read).transpose()?;
    // Each member and each gateway replica keeps a connection, and a follower two.
    rlimit::increase_nofile_limit(u64::MAX).context("raising the limit on open files")?;
    let listen = options.listen.context("--listen is missing")?;
    let listener = listen::bind(listen).await?;
    let listening = listener.local_addr()?;
    let or_listening = |given: Vec<_>, flag: &str| match given {
        given if !given.is_empty() => Ok(given),
        _ if listening.ip().is_unspecified() => {
            bail!("--listen {listen} is no address to connect to: add {flag} HOST:PORT")
        }
        _ => Ok(vec![listening.to_string().parse::<http::uri::Authority>()?]),
    };
    let advertised = or_listening(options.advertise, "--advertise")?;
    let backing = storage.open(&seal)?;
    let own_address = match (&backing, options.peer_address) {
        (Backing::Embedded(_), None) => listening.to_string(),
        (_, given) => or_listening(given.into_iter().collect(), "--peer-address")?[0].to_string(),
    };
    let addresses = advertised.iter().map(ToString::to_string).collect();
    let settings =
        Settings { addresses, own_address, listening, certificate_lifetime: options.certificate_lifetime, seal, oidc };
    let replica = Replica {
        settings: Arc::new(settings),
        door: Door::open(listener),
        dialer,
        gitops: options.gitops.connect().await?,
        hosted_in: options.hosted_in,
        hosts: advertised.iter().map(|address| address.host().trim_matches(['[', ']']).to_owned()).collect(),
        own_authority,
        admin_config: storage.data_dir()?.join("admin.yaml"),
        tenure: Mutex::default(),
    };
    MetricsServer::open(crate::PROGRAM, metrics_listen).await?.show(replica.door.clone());
    tracing::info!(%listening, "listening");
    // Nothing needs a graceful end: what was acknowledged is on disk, and every client reconnects.
    let outcome = tokio::select! {
        Err(error) = replica.live(&backing) => Err(error),
        () = terminated => Ok(()),
    };
    replica.resign().await;
    outcome
}

impl Replica {
    async fn live(&self, backing: &Backing) -> Result<Infallible> {
        let mut last_cause = String::new();
        loop {
            let ended = match backing {
                Backing::Embedded(store) => self.lead(store.clone()).await,
                Backing::Etcd(etcd) => self.take_part(etcd).await,
            };
            let cause = ended.as_ref().err().map(describe).unwrap_or_default();
            self.door.stand_idle(if cause.is_empty() { "a leader is being chosen" } else { &cause });
            self.resign().await;
            match ended {
                Ok(()) => {}
                Err(error) if error.is::<store::Error>() => {
                    if cause != last_cause {
                        tracing::error!(cause, "no change can be made; serving goes on, and this keeps trying");
                    }
                    sleep(PAUSE_AFTER_FAILURE).await;
                }
                Err(error) => return Err(error),
            }
            last_cause = cause;
        }
    }

    async fn resign(&self) {
        let tenure = self.tenure.lock().take();
        if let Some(tenure) = tenure {
            tenure.resign().await;
        }
    }

    async fn take_part(&self, etcd: &Arc<Etcd>) -> Result<()> {
        // First, so that a replica which cannot use the store never leads.
        let root = etcd.record(Root::KEY).await?.map(|json| Root::decode(&json)).transpose()?;
        let authority = root.map(|root| self.show(&root)).transpose()?;
        let Some(leader) = etcd.leader().await? else {
            let Some(tenure) = etcd.campaign(&self.settings.own_address).await?.map(Arc::new) else { return Ok(()) };
            *self.tenure.lock() = Some(tenure.clone());
            let lead = async {
                tenure.settle().await?;
                self.lead(tenure.clone()).await
            };
            return tokio::select! {
                biased;
                error = tenure.hold() => Err(error.into()),
                ended = lead => ended,
            };
        };
        // Its own address is that of an earlier run, whose lease has yet to run out.
        let Some(authority) = authority.filter(|_| leader.address != self.settings.own_address) else {
            sleep(FOLLOW_PERIOD).await;
            return Ok(());
        };
        tracing::info!(leader = leader.address, "following");
        self.door.take(Posture::Following(leader.address.clone()));
        let follow = async {
            while etcd.leader().await?.as_ref() == Some(&leader) {
                sleep(FOLLOW_PERIOD).await;
            }
            Ok(())
        };
        self.with_admin_config(&authority, follow).await
    }

    /// Gives the door its certificate.
    fn show(&self, root: &Root) -> Result<Authority> {
        let authority = root.open_authority(&self.settings.seal)?;
        self.door.show(authority.acceptor(&self.hosts)?);
        metrics::note_certificate("ca", &authority.bundle);
        Ok(authority)
    }

    async fn with_admin_config(&self, authority: &Authority, term: impl Future<Output = Result<()>>) -> Result<()> {
        tokio::select! {
            ended = term => ended,
            never = admin_config::keep(&self.admin_config, authority, &self.settings) => match never {},
        }
    }

    async fn lead(&self, store: Arc<dyn Store>) -> Result<()> {
        let (mut stored, seal) = (store.read().await?, &self.settings.seal);
        let found = Root::of(&stored)?;
        let mut root = match found.clone() {
            Some(root) => root,
            None => Root::found(self.own_authority.clone().map_or_else(|| AuthorityRecord::generate(seal), Ok)?),
        };
        root.seal(seal)?;
        if found.as_ref() != Some(&root) {
            let mut changes = Changes::default();
            changes.put("", &root);
            store.commit(stored.revision, changes.encode()?).await?;
            stored.revision += 1;
        }
        if self.own_authority.as_ref().is_some_and(|own| own.certificate != root.authority.certificate) {
            tracing::warn!("--ca-cert counts only at the first start; `rayfleet ca rotate` replaces the fleet's CA");
        }
        let authority = Arc::new(self.show(&root)?);
        self.door.prepare_to_lead();
        tracing::info!(fleet = root.id, epoch = root.epoch, "leading");
        let (fleet, coordinator) =
            fleet::open(store, stored, root, self.dialer.clone(), self.hosted_in.clone()).await?;
        let api = Api::new(fleet.clone(), authority.clone(), self.settings.clone(), self.door.refusals.clone());
        self.door.take(Posture::Leading(api.serve()?));
        let objects = async {
            let Some(gitops) = &self.gitops else { return pending().await };
            gitops.run(&fleet).await
        };
        // In a task of its own, so that nothing else in this term can hold it up.
        let coordinator = AbortOnDropHandle::new(tokio::spawn(coordinator.run()));
        tokio::select! {
        ended = self.with_admin_config(&authority, async { Ok(coordinator.await??) }) => ended,
        never = objects => match never {},
        }
    }
}
