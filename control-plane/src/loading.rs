//! Gets the store's records into memory before a term: by reading them, and on etcd by following the leader's writes.

use std::{mem, sync::Arc, thread, time::Duration};

use futures::TryStreamExt;
use tokio::{
    sync::watch,
    task::block_in_place,
    time::{sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    core::StoredFleet,
    store::{
        Error, Scan, Store,
        etcd::{Changes, Etcd, LeaderLease, Watch},
    },
};

const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(250);
/// No other replica can lead while the elected one catches up.
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(30);

pub async fn read(mut scan: Scan) -> Result<StoredFleet, Error> {
    let mut stored = StoredFleet::default();
    stored.contents.revision = scan.generation;
    while let Some(page) = scan.pages.try_next().await? {
        for (key, json) in page {
            stored.set(key, Some(json));
        }
    }
    prepare(&mut stored);
    Ok(stored)
}

/// Uses every core, since this is most of the time that a start takes.
fn prepare(stored: &mut StoredFleet) {
    let preparations = stored.take_preparations();
    if preparations.is_empty() {
        return;
    }
    let cores = thread::available_parallelism().map_or(1, usize::from);
    block_in_place(|| {
        thread::scope(|scope| {
            for share in preparations.chunks(preparations.len().div_ceil(cores)) {
                scope.spawn(move || share.iter().for_each(|prepare| prepare()));
            }
        });
    });
}

pub async fn read_missing_revisions(store: &dyn Store, stored: &mut StoredFleet) -> Result<(), Error> {
    for key in stored.missing_revisions() {
        let json = store.get(&key).await?;
        stored.set(key, json);
    }
    Ok(())
}

/// A follower's copy of the store. It outlasts a change of leader, and an outage of etcd.
pub struct Mirror {
    /// How reading the store has ended, or `None` while that goes on.
    has_read: watch::Receiver<Option<Result<(), Error>>>,
    /// The revision of etcd at which the task should end.
    until: watch::Sender<Option<i64>>,
    task: AbortOnDropHandle<StoredFleet>,
}

impl Mirror {
    pub fn start(etcd: Arc<Etcd>) -> Self {
        let (report, has_read) = watch::channel(None);
        let (until, wanted) = watch::channel(None);
        Self {
            has_read,
            until,
            task: AbortOnDropHandle::new(tokio::spawn(mirror(etcd, report, wanted))),
        }
    }

    /// Fails if the last attempt to read the store has.
    pub fn is_warm(&self) -> Result<bool, Error> {
        Ok(self.has_read.borrow().clone().transpose()?.is_some())
    }

    /// All that the leaders before this one have committed.
    pub async fn take_over(self, lease: &LeaderLease) -> Result<StoredFleet, Error> {
        self.until.send_replace(Some(lease.elected_at));
        let (generation, finished) = lease.finish_journal().await?;
        let caught_up = timeout(CATCH_UP_TIMEOUT, self.task).await;
        let mut stored = caught_up
            .map_err(|_| Error::Failed("this replica cannot catch up with etcd, so another should lead".into()))?
            .map_err(|cause| Error::Failed(cause.to_string()))?;
        if stored.contents.revision != generation {
            return Err(Error::Failed("etcd has been set back, so it must be read again".into()));
        }
        stored.set_all(finished);
        Ok(stored)
    }
}

async fn mirror(
    etcd: Arc<Etcd>,
    report: watch::Sender<Option<Result<(), Error>>>,
    mut until: watch::Receiver<Option<i64>>,
) -> StoredFleet {
    loop {
        let attempt = async {
            let (scan, watch) = etcd.scan("").await?;
            report.send_replace(None);
            Ok::<_, Error>((read(scan).await?, watch))
        };
        match attempt.await {
            Ok((stored, watch)) => {
                report.send_replace(Some(Ok(())));
                if let Some(stored) = follow(stored, watch, &mut until).await {
                    return stored;
                }
                tracing::warn!("this replica has missed changes in etcd, and reads the store again");
                report.send_replace(None);
            }
            Err(error) => {
                let cause = error.to_string();
                if !matches!(report.send_replace(Some(Err(error))), Some(Err(_))) {
                    tracing::warn!(cause, "cannot read the store");
                }
            }
        }
        sleep(PAUSE_AFTER_FAILURE).await;
    }
}

/// `None` if changes have been missed.
async fn follow(
    mut stored: StoredFleet,
    mut watch: Watch,
    until: &mut watch::Receiver<Option<i64>>,
) -> Option<StoredFleet> {
    let mut has_failed = false;
    while !until.borrow_and_update().is_some_and(|end| watch.has_reached(end)) {
        let changes = tokio::select! {
            Ok(()) = until.changed() => continue,
            changes = watch.next() => changes,
        };
        let had_failed = mem::replace(&mut has_failed, changes.is_err());
        if let Err(cause) = changes.as_ref()
            && !had_failed
        {
            tracing::warn!(%cause, "cannot follow the changes in etcd; trying again");
        }
        let Ok(changes) = changes else {
            sleep(PAUSE_AFTER_FAILURE).await;
            continue;
        };
        let Changes { writes, generation } = changes?;
        stored.contents.revision = generation;
        for (key, json) in writes {
            stored.set(key, json);
        }
        prepare(&mut stored);
    }
    Some(stored)
}
