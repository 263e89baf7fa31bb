//! One task for each object. A slow or broken object delays no other, passes over one object never overlap, and
//! what a reconciler remembers about an object goes when the object does.

use std::{
    collections::HashMap,
    panic::AssertUnwindSafe,
    sync::{Arc, LazyLock},
    time::Duration,
};

use anyhow::{Result, anyhow};
use futures::FutureExt;
use parking_lot::Mutex;
use prometheus_client::metrics::{
    counter::Counter,
    family::Family,
    histogram::{Histogram, exponential_buckets},
};
use rayfleet_resources::names::ObjectKey;
use tokio::{
    sync::{Notify, watch},
    time::{Instant, timeout},
};

use super::Backoff;

/// Whether the workers may act. Without it they end, and when it comes every object gets a pass.
pub type Permit = watch::Receiver<bool>;

/// A request to an API server whose packets vanish would otherwise hang for minutes.
const LONGEST_PASS: Duration = Duration::from_secs(120);

type ByKind<M> = LazyLock<Family<[(&'static str, &'static str); 1], M>>;
pub static PASS_SECONDS: ByKind<Histogram> =
    LazyLock::new(|| Family::new_with_constructor(|| Histogram::new(exponential_buckets(0.001, 4.0, 9))));
pub static FAILED_PASSES: ByKind<Counter> = LazyLock::new(Family::default);

/// When the next pass is due, if nothing changes before.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Next {
    After(Duration),
    OnChange,
    /// The object no longer exists.
    Forget,
}

pub trait Reconcile: Send + Sync + 'static {
    const KIND: &str;
    /// Kept from pass to pass. It is lost in a restart, which may cost time but nothing else.
    type State: Default + Send;

    fn keys(&self) -> Vec<ObjectKey>;

    fn reconcile(&self, key: &ObjectKey, state: &mut Self::State) -> impl Future<Output = Result<Next>> + Send;
}

pub struct Workers<R> {
    pub reconciler: Arc<R>,
    permit: Permit,
    running: Mutex<HashMap<ObjectKey, Arc<Notify>>>,
}

impl<R: Reconcile> Workers<R> {
    pub fn start(reconciler: Arc<R>, mut permit: Permit) -> Arc<Self> {
        let workers = Arc::new(Self {
            reconciler,
            permit: permit.clone(),
            running: Mutex::default(),
        });
        let resumed = workers.clone();
        tokio::spawn(async move {
            loop {
                if *permit.borrow_and_update() {
                    resumed.reconciler.keys().into_iter().for_each(|key| resumed.wake(key));
                }
                if permit.changed().await.is_err() {
                    return;
                }
            }
        });
        workers
    }

    /// A permit whose sender has gone counts as withdrawn.
    fn may_act(&self) -> bool {
        *self.permit.borrow()
    }

    pub fn wake(self: &Arc<Self>, key: ObjectKey) {
        let mut running = self.running.lock();
        if !self.may_act() && !running.contains_key(&key) {
            return;
        }
        let woken = running.entry(key).or_insert_with_key(|key| {
            let woken = Arc::<Notify>::default();
            tokio::spawn(self.clone().work(key.clone(), woken.clone()));
            woken
        });
        woken.notify_one();
    }

    /// A cache listener that wakes the worker which `key` picks.
    pub fn waker<K, F>(self: &Arc<Self>, key: F) -> impl Fn(&K) + Send + Sync + use<K, F, R>
    where
        F: Fn(&K) -> Option<ObjectKey> + Send + Sync,
    {
        let workers = self.clone();
        move |object| key(object).into_iter().for_each(|key| workers.wake(key))
    }

    async fn work(self: Arc<Self>, key: ObjectKey, woken: Arc<Notify>) {
        let mut state = R::State::default();
        let mut backoff = Backoff::default();
        woken.notified().await;
        loop {
            // This pass sees every change so far, so none of them needs another.
            woken.notified().now_or_never();
            let mut permit = self.permit.clone();
            let started = Instant::now();
            let pass = async {
                tokio::select! {
                    biased;
                    () = permit.wait_for(|is_given| !is_given).map(drop) => Ok(Next::Forget),
                    outcome = self.reconciler.reconcile(&key, &mut state) => outcome,
                }
            };
            let pass = AssertUnwindSafe(timeout(LONGEST_PASS, pass)).catch_unwind();
            let outcome = match pass.await {
                Ok(Ok(outcome)) => outcome,
                Ok(Err(_)) => Err(anyhow!("it took longer than {LONGEST_PASS:?}")),
                Err(_) => Err(anyhow!("it panicked")),
            };
            let has_failed = outcome.as_ref().is_err_and(|error| !super::write::is_conflict(error));
            PASS_SECONDS
                .get_or_create(&[("kind", R::KIND)])
                .observe(started.elapsed().as_secs_f64());
            FAILED_PASSES
                .get_or_create(&[("kind", R::KIND)])
                .inc_by(has_failed.into());
            let next = match outcome {
                Ok(next) => {
                    backoff = Backoff::default();
                    next
                }
                Err(_) if !has_failed => Next::After(backoff.next_pause()),
                Err(error) => {
                    tracing::warn!(kind = R::KIND, object = %key, cause = ?super::write::explain(&error), "a pass failed");
                    Next::After(backoff.next_pause())
                }
            };
            match next {
                Next::After(pause) => drop(timeout(pause, woken.notified()).await),
                Next::OnChange => woken.notified().await,
                Next::Forget => {
                    let mut running = self.running.lock();
                    if woken.notified().now_or_never().is_none() {
                        running.remove(&key);
                        return;
                    }
                }
            }
        }
    }
}
