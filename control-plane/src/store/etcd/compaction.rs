//! etcd keeps every old value until it is compacted, and takes no write at all once it is full.

use std::mem;

use etcd_client::GetOptions;
use parking_lot::Mutex;
use tonic::Code;

use super::{Error, Etcd, LONG_TIMEOUT};

/// The history that rayfleet causes stays between one and two times this.
const BYTES_BETWEEN_COMPACTIONS: usize = 32 << 20;

/// Compacting affects everyone who shares the etcd, so it is done only after much has been written, and spares what is
/// recent.
#[derive(Default)]
pub struct History(Mutex<Written>);

#[derive(Default)]
struct Written {
    /// etcd's own revision when `bytes` was last 0. `None` before the first time.
    since: Option<i64>,
    bytes: usize,
}

impl Etcd {
    pub(super) async fn limit_history(&self, written: usize) {
        let is_due = {
            let mut history = self.history.0.lock();
            history.bytes += written;
            history.since.is_none() || history.bytes >= BYTES_BETWEEN_COMPACTIONS
        };
        if is_due && let Err(cause) = self.compact().await {
            tracing::warn!(%cause, "cannot compact etcd; turn on its --auto-compaction-retention");
        }
    }

    async fn compact(&self) -> Result<(), Error> {
        let key = &self.prefix;
        let answer = self.request(LONG_TIMEOUT, |mut client| async move {
            client.get(&**key, Some(GetOptions::new().with_count_only())).await
        });
        let since = answer.await?.header().map(|header| header.revision());
        let before = mem::replace(&mut *self.history.0.lock(), Written { since, bytes: 0 });
        let Some(revision) = before.since else { return Ok(()) };
        self.request(LONG_TIMEOUT, |mut client| async move {
            match client.compact(revision, None).await {
                // Somebody else has compacted further already.
                Err(etcd_client::Error::GRpcStatus(status)) if status.code() == Code::OutOfRange => Ok(()),
                answer => answer.map(drop),
            }
        })
        .await
    }
}
