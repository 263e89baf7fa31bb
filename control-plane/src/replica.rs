//! One process's life. It leads, follows or waits, one term after another. Whatever goes wrong in a term, the next
//! starts from what is stored.

use std::{convert::Infallible, fs, future::pending, net::SocketAddr, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, Result, bail};
use parking_lot::Mutex;
use rayfleet_probe::Dialer;
use rayfleet_startup::{
    certificates::Certificates,
    listen,
    metrics::{self, MetricsServer},
    process::{self, describe},
};
use tokio::{runtime::Handle, task::spawn_blocking, time::sleep};
use tokio_util::sync::CancellationToken;

use crate::{
    admin_config,
    api::{Api, CallerThreads, Settings},
    clock,
    core::Config,
    doctor,
    gitops::GitOps,
    identity::{Authority, Oidc, Seal},
    listener::{LeadershipState, Listener},
    options::{Backend, Serving, Storage},
    runtime::Runtime,
    store::{
        self, Contents, Store, Transaction,
        etcd::{Etcd, LeaderLease},
        records::{AuthorityRecord, Root},
    },
    tenants::Tenants,
};

const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(500);
/// How often a follower looks who leads. Unlike a watch, this has no history to lose, and notices a lost quorum.
const FOLLOW_PERIOD: Duration = Duration::from_millis(250);

struct Replica {
    settings: Arc<Settings>,
    listener: Arc<Listener>,
    dialer: Dialer,
    gitops: Option<GitOps>,
    config: Config,
    hosts: Vec<String>,
    own_certificates: Option<Arc<Certificates>>,
    own_authority: Option<AuthorityRecord>,
    admin_config: PathBuf,
    lease: Mutex<Option<Arc<LeaderLease>>>,
}

fn own_authority(options: &Serving, seal: &Seal) -> Result<Option<AuthorityRecord>> {
    let Some((certificate, key)) = options.ca_cert.as_ref().zip(options.ca_key.as_ref()) else {
        return Ok(None);
    };
    let read = || AuthorityRecord::supplied(&fs::read_to_string(certificate)?, &fs::read_to_string(key)?, seal);
    read()
        .map(Some)
        .with_context(|| format!("--ca-cert {} and --ca-key {}", certificate.display(), key.display()))
}

pub async fn run(storage: Storage, options: Serving, metrics_listen: Option<SocketAddr>) -> Result<()> {
    let terminated = process::termination()?;
    let seal = storage.seal()?;
    let own_authority = own_authority(&options, &seal)?;
    let dialer = Dialer::new(&options.dial)?;
    let oidc = options.oidc.as_deref().map(Oidc::read).transpose()?;
    if let Some(oidc) = &oidc {
        tokio::spawn(oidc.clone().refresh_forever());
    }
    let tenants = options.tenants.as_deref().map(Tenants::read).transpose()?;
    // Each member and each gateway replica keeps a connection, and a follower two.
    rlimit::increase_nofile_limit(u64::MAX).context("raising the limit on open files")?;
    let listen = options.listen.context("--listen is missing")?;
    let socket = listen::bind(listen).await?;
    let listening = socket.local_addr()?;
    let or_listening = |given: Vec<_>, flag: &str| match given {
        given if !given.is_empty() => Ok(given),
        _ if listening.ip().is_unspecified() => {
            bail!("--listen {listen} is no address to connect to: add {flag} HOST:PORT")
        }
        _ => Ok(vec![listening.to_string().parse::<http::uri::Authority>()?]),
    };
    let advertised = or_listening(options.advertise, "--advertise")?;
    let backend = storage.open(&seal)?;
    let own_address = match (&backend, options.peer_address) {
        (Backend::Embedded(_), None) => listening.to_string(),
        (_, given) => or_listening(given.into_iter().collect(), "--peer-address")?[0].to_string(),
    };
    let addresses = advertised.iter().map(ToString::to_string).collect();
    let settings = Settings {
        addresses,
        own_address,
        listening,
        certificate_lifetime: options.certificate_lifetime,
        seal,
        oidc,
        caller_threads: CallerThreads::start()?,
        setup: doctor::Setup {
            is_on_etcd: matches!(backend, Backend::Etcd(_)),
            tls_dir: options.tls_dir.clone(),
        },
    };
    let replica = Replica {
        settings: Arc::new(settings),
        listener: Listener::start(socket),
        dialer,
        gitops: options.gitops.connect().await?,
        config: Config {
            hosted_in: options.hosted_in.map(Into::into),
            tenants: Arc::new(tenants.unwrap_or_default()),
        },
        hosts: advertised
            .iter()
            .map(|address| address.host().trim_matches(['[', ']']).to_owned())
            .collect(),
        own_certificates: options.tls_dir.map(Certificates::watch).transpose()?,
        own_authority,
        admin_config: storage.data_dir()?.join("admin.yaml"),
        lease: Mutex::default(),
    };
    MetricsServer::open(crate::PROGRAM, metrics_listen)
        .await?
        .show(replica.listener.clone());
    tracing::info!(%listening, "listening");
    // No graceful end is needed: what was acknowledged is on disk, and every client reconnects.
    let outcome = tokio::select! {
        Err(error) = replica.run_terms(&backend) => Err(error),
        () = terminated => Ok(()),
    };
    replica.resign().await;
    outcome
}

impl Replica {
    async fn run_terms(&self, backend: &Backend) -> Result<Infallible> {
        let mut last_cause = String::new();
        loop {
            let ended = match backend {
                Backend::Embedded(store) => self.lead(store.clone()).await,
                Backend::Etcd(etcd) => self.lead_or_follow(etcd).await,
            };
            let cause = ended.as_ref().err().map(describe).unwrap_or_default();
            self.listener.set_idle(if cause.is_empty() {
                "a leader is being chosen"
            } else {
                &cause
            });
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
        let lease = self.lease.lock().take();
        if let Some(lease) = lease {
            lease.resign().await;
        }
    }

    async fn lead_or_follow(&self, etcd: &Arc<Etcd>) -> Result<()> {
        // First, so that a replica which cannot use the store never leads.
        let root = etcd
            .record(Root::KEY)
            .await?
            .map(|json| Root::decode(&json))
            .transpose()?;
        let authority = root.map(|root| self.install_authority(&root)).transpose()?;
        let Some(leader) = etcd.leader().await? else {
            let Some(lease) = etcd.campaign(&self.settings.own_address).await?.map(Arc::new) else {
                return Ok(());
            };
            *self.lease.lock() = Some(lease.clone());
            let lead = async {
                lease.finish_journal().await?;
                self.lead(lease.clone()).await
            };
            return tokio::select! {
                biased;
                error = lease.keep_alive() => Err(error.into()),
                ended = lead => ended,
            };
        };
        // A leader at this replica's own address is an earlier run whose lease has yet to run out.
        let authority = match authority {
            Some(authority) if leader.address != self.settings.own_address => authority,
            _ => {
                sleep(FOLLOW_PERIOD).await;
                return Ok(());
            }
        };
        tracing::info!(leader = leader.address, "following");
        self.listener
            .set_state(LeadershipState::Following(leader.address.clone()));
        let follow = async {
            while etcd.leader().await?.as_ref() == Some(&leader) {
                sleep(FOLLOW_PERIOD).await;
            }
            Ok(())
        };
        self.with_admin_config(&authority, follow).await
    }

    /// Opens the fleet's CA, and gives the listener a certificate from it.
    fn install_authority(&self, root: &Root) -> Result<Authority> {
        let authority = root.open_authority(&self.settings.seal)?;
        self.listener
            .set_acceptor(authority.acceptor(&self.hosts, self.own_certificates.clone())?);
        metrics::record_certificate_expiry("ca", &authority.bundle);
        Ok(authority)
    }

    async fn with_admin_config(&self, authority: &Authority, term: impl Future<Output = Result<()>>) -> Result<()> {
        tokio::select! {
            ended = term => ended,
            never = admin_config::keep_current(&self.admin_config, authority, &self.settings) => match never {},
        }
    }

    /// Creates the fleet in an empty store. In any other it migrates the records, and seals the CA's key if it can.
    async fn prepare_store(&self, store: &dyn Store, stored: &mut Contents) -> Result<Root> {
        let seal = &self.settings.seal;
        let found = Root::of(stored)?;
        let mut root = match found.clone() {
            Some(root) => root,
            None => {
                let authority = self
                    .own_authority
                    .clone()
                    .map_or_else(|| AuthorityRecord::generate(seal), Ok)?;
                Root::new(hex::encode(rand::random::<[u8; 16]>()), authority, clock::now())
            }
        };
        let mut transaction = Transaction::default();
        store::migrate(stored, &mut root, &mut transaction);
        root.seal(seal)?;
        if found.as_ref() != Some(&root) {
            transaction.put("", &root);
            let writes = transaction.encode()?;
            let generation = stored.revision;
            stored.apply(&writes);
            store.commit(generation, writes).await?;
        }
        Ok(root)
    }

    async fn lead(&self, store: Arc<dyn Store>) -> Result<()> {
        clock::follow_wall_clock();
        let mut stored = store.read().await?;
        let root = self.prepare_store(&*store, &mut stored).await?;
        if self
            .own_authority
            .as_ref()
            .is_some_and(|own| own.certificate != root.authority.certificate)
        {
            tracing::warn!("--ca-cert counts only at the first start; `rayfleet ca rotate` replaces the fleet's CA");
        }
        let authority = Arc::new(self.install_authority(&root)?);
        self.dialer
            .links
            .trust
            .set_credentials(&authority.prober_credentials()?)?;
        self.listener.prepare_to_lead();
        tracing::info!(fleet = root.id, epoch = root.epoch, "leading");
        let (runtime, fleet) = Runtime::start(store, stored, root, self.dialer.clone(), self.config.clone()).await?;
        let api = Api::new(
            fleet.clone(),
            authority.clone(),
            self.settings.clone(),
            self.listener.refused_peers.clone(),
        );
        self.listener.set_state(LeadershipState::Leading(api.serve()?));
        let gitops = async {
            let Some(gitops) = &self.gitops else {
                return pending().await;
            };
            gitops.run(fleet).await
        };
        // The runtime has a thread of its own, so that it and the streams which feed it cannot hold each other up.
        let term = CancellationToken::new();
        let running = term.clone().run_until_cancelled_owned(runtime.run());
        let runtime = spawn_blocking(move || Handle::current().block_on(running).unwrap_or(Ok(())));
        let _ends_with_term = term.drop_guard();
        tokio::select! {
            ended = self.with_admin_config(&authority, async { Ok(runtime.await??) }) => ended,
            never = gitops => match never {},
        }
    }
}
