//! Bounds the connections that have not yet shown who they are, or what they want.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;
use tokio::sync::watch;

/// When there are too many, the oldest makes way. So idle connections cannot keep out a peer that gets on with its
/// handshake, as they could if new ones had to wait.
pub struct Strangers {
    limit: usize,
    queue: Mutex<Queue>,
}

#[derive(Default)]
struct Queue {
    arrivals: u64,
    waiting: BTreeMap<u64, watch::Sender<bool>>,
}

/// One connection's place among the strangers, until it is dropped or [`Stranger::admit`] is called.
pub struct Stranger {
    all: Arc<Strangers>,
    number: u64,
    is_evicted: watch::Receiver<bool>,
}

impl Strangers {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self {
            limit,
            queue: Mutex::default(),
        })
    }

    pub fn arrive(self: &Arc<Self>) -> Stranger {
        let (evict, is_evicted) = watch::channel(false);
        let mut queue = self.queue.lock();
        if queue.waiting.len() >= self.limit
            && let Some((_, oldest)) = queue.waiting.pop_first()
        {
            oldest.send_replace(true);
        }
        queue.arrivals += 1;
        let number = queue.arrivals;
        queue.waiting.insert(number, evict);
        Stranger {
            all: self.clone(),
            number,
            is_evicted,
        }
    }
}

impl Stranger {
    /// From now on the connection is never evicted.
    pub fn admit(&self) {
        self.all.queue.lock().waiting.remove(&self.number);
    }

    /// `None` if the connection is evicted before `work` has ended.
    pub async fn unless_evicted<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let mut is_evicted = self.is_evicted.clone();
        tokio::select! {
            outcome = work => Some(outcome),
            true = async { is_evicted.wait_for(|it| *it).await.is_ok() } => None,
        }
    }
}

impl Drop for Stranger {
    fn drop(&mut self) {
        self.admit();
    }
}

#[cfg(test)]
mod tests {
    use std::future::pending;

    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn the_oldest_stranger_makes_way_and_an_admitted_one_never_does() {
        let strangers = Strangers::new(2);
        let admitted = strangers.arrive();
        admitted.admit();
        let others = [(); 3].map(|()| strangers.arrive());
        let is_evicted = |it: &Stranger| it.unless_evicted(pending::<()>()).now_or_never().is_some();
        assert!(!is_evicted(&admitted));
        assert_eq!(others.each_ref().map(is_evicted), [true, false, false]);
    }
}
