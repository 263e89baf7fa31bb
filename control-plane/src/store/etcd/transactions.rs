//! Transactions of any size, fenced by the leader's lease.
//!
//! One that etcd would refuse is first written in parts to the journal. Raising the revision then commits it. Readers
//! lay a committed journal over the records, so it does not matter when, or by which leader, it is spread over them.

use std::mem;

use async_trait::async_trait;
use etcd_client::{Compare, CompareOp, DeleteOptions, Txn, TxnOp};
use futures::{StreamExt, TryStreamExt, stream};
use prost::Message;

use super::{LONG_TIMEOUT, LeaderLease, RECORDS, REVISION, election::LEADER};
use crate::store::{Error, Generation, Scan, Store, Writes};

/// Below etcd's defaults of 128 operations and 1.5 MiB.
const MAX_OPERATIONS: usize = 120;
const MAX_BYTES: usize = 1 << 20;
/// A large commit must not take a round trip for each of its parts, since nothing is planned meanwhile.
const PARTS_AT_ONCE: usize = 8;
const JOURNAL: &str = "journal/";

#[derive(Clone, Message)]
struct Part {
    #[prost(message, repeated, tag = "1")]
    writes: Vec<Write>,
}

#[derive(Clone, Message)]
struct Write {
    #[prost(string, tag = "1")]
    key: String,
    #[prost(bytes = "vec", optional, tag = "2")]
    value: Option<Vec<u8>>,
}

/// Each part fits into one of etcd's transactions.
fn split(writes: Writes) -> Vec<Part> {
    let mut parts = Vec::new();
    let mut part = Part::default();
    let mut bytes = 0;
    for write in writes.into_iter().map(|(key, value)| Write { key, value }) {
        bytes += write.encoded_len();
        if !part.writes.is_empty() && (part.writes.len() == MAX_OPERATIONS || bytes > MAX_BYTES) {
            parts.push(mem::take(&mut part));
            bytes = write.encoded_len();
        }
        part.writes.push(write);
    }
    parts.push(part);
    parts
}

pub(super) fn journal_of(revision: Generation) -> String {
    format!("{JOURNAL}{revision:020}/")
}

fn damaged(key: &str) -> Error {
    Error::Failed(format!(
        "etcd's key {key} is damaged: restore a backup under another prefix"
    ))
}

pub(super) fn parse_revision(value: Option<&[u8]>) -> Result<Generation, Error> {
    value
        .map_or(Some(0), |value| str::from_utf8(value).ok()?.parse().ok())
        .ok_or_else(|| damaged(REVISION))
}

/// The one transaction that may be committed but not yet spread.
pub(super) fn committed_writes(journal: &[(String, Vec<u8>)], revision: Generation) -> Result<Writes, Error> {
    let folder = journal_of(revision);
    let mut writes = Writes::new();
    for (key, value) in journal.iter().filter(|(key, _)| key.starts_with(&folder)) {
        let part = Part::decode(&value[..]).map_err(|_| damaged(key))?;
        writes.extend(part.writes.into_iter().map(|Write { key, value }| (key, value)));
    }
    Ok(writes)
}

impl LeaderLease {
    /// The revision is a condition too, so that an attempt which timed out cannot take effect late.
    async fn write_at(&self, revision: Generation, operations: Vec<TxnOp>) -> Result<(), Error> {
        let is_at_revision = match revision {
            0 => Compare::create_revision(self.etcd.key(REVISION), CompareOp::Equal, 0),
            _ => Compare::value(self.etcd.key(REVISION), CompareOp::Equal, revision.to_string()),
        };
        let leads = Compare::lease(self.etcd.key(LEADER), CompareOp::Equal, self.lease);
        let transaction = &Txn::new().when([leads, is_at_revision]).and_then(operations);
        let answer = self
            .etcd
            .request(LONG_TIMEOUT, |mut client| async move {
                client.txn(transaction.clone()).await
            })
            .await?;
        answer.succeeded().then_some(()).ok_or(Error::Deposed)
    }

    /// In any order, so no two of the transactions may have a key in common.
    async fn write_all_at(
        &self,
        revision: Generation,
        transactions: &mut (dyn Iterator<Item = Vec<TxnOp>> + Send),
    ) -> Result<(), Error> {
        let write = |operations| self.write_at(revision, operations);
        let transactions = stream::iter(transactions).map(Ok);
        transactions.try_for_each_concurrent(PARTS_AT_ONCE, write).await
    }

    fn operations(&self, part: Part) -> Vec<TxnOp> {
        let operation = |Write { key, value }| {
            let key = self.etcd.key(&format!("{RECORDS}{key}"));
            if let Some(value) = value {
                TxnOp::put(key, value, None)
            } else {
                TxnOp::delete(key, None)
            }
        };
        part.writes.into_iter().map(operation).collect()
    }

    async fn advance(&self, after: Generation, mut operations: Vec<TxnOp>) -> Result<(), Error> {
        operations.push(TxnOp::put(self.etcd.key(REVISION), (after + 1).to_string(), None));
        match self.write_at(after, operations).await {
            // An earlier attempt whose answer was lost has done it, if nobody else can have.
            Err(Error::Deposed) if self.etcd.position().await?.0 == after + 1 => {
                self.write_at(after + 1, Vec::new()).await
            }
            outcome => outcome,
        }
    }

    async fn apply_journal(&self, revision: Generation, parts: Vec<Part>, folder: &str) -> Result<(), Error> {
        let mut transactions = parts.into_iter().map(|part| self.operations(part));
        self.write_all_at(revision, &mut transactions).await?;
        self.write_at(
            revision,
            vec![TxnOp::delete(
                self.etcd.key(folder),
                Some(DeleteOptions::new().with_prefix()),
            )],
        )
        .await
    }

    /// Before the first write: finishes what the last leader had committed, and drops what it had not. Returns the
    /// store's generation, and the writes that it has finished.
    pub async fn finish_journal(&self) -> Result<(Generation, Writes), Error> {
        let (generation, revision) = self.etcd.position().await?;
        let journal = self.etcd.pages(JOURNAL, "", revision).try_concat().await?;
        let uncommitted = journal_of(generation + 1);
        if journal.iter().any(|(key, _)| key.starts_with(&uncommitted)) {
            self.apply_journal(generation, Vec::new(), &uncommitted).await?;
        }
        let writes = committed_writes(&journal, generation)?;
        if !writes.is_empty() {
            let parts = split(writes.clone());
            self.apply_journal(generation, parts, &journal_of(generation)).await?;
        }
        Ok((generation, writes))
    }
}

#[async_trait]
impl Store for LeaderLease {
    async fn scan(&self, prefix: &str) -> Result<Scan, Error> {
        Ok(self.etcd.scan(prefix).await?.0)
    }

    /// A commit has spread its journal by the time that it returns.
    async fn get(&self, key: &str) -> Result<Option<Vec<u8>>, Error> {
        self.etcd.record(key).await
    }

    async fn commit(&self, after: Generation, writes: Writes) -> Result<(), Error> {
        let sizes = writes
            .iter()
            .map(|(key, value)| key.len() + value.as_ref().map_or(0, Vec::len));
        self.etcd.limit_history(sizes.sum()).await;
        let mut parts = split(writes);
        if parts.len() == 1 {
            return self.advance(after, self.operations(parts.remove(0))).await;
        }
        let folder = journal_of(after + 1);
        let entry = |(index, part): (usize, &Part)| {
            let key = self.etcd.key(&format!("{folder}{index:08}"));
            vec![TxnOp::put(key, part.encode_to_vec(), None)]
        };
        self.write_all_at(after, &mut parts.iter().enumerate().map(entry))
            .await?;
        self.advance(after, Vec::new()).await?;
        self.apply_journal(after + 1, parts, &folder).await
    }
}
