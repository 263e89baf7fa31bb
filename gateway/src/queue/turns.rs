//! Lets only a few requests do something at once, without letting a slow one hold up the rest for long.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::Semaphore,
    time::{sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;

pub struct Turns {
    free: Arc<Semaphore>,
    length: Duration,
}

/// It ends when it is dropped, or has had its length.
pub type Turn = AbortOnDropHandle<()>;

impl Turns {
    pub fn new(at_once: usize, length: Duration) -> Self {
        Self {
            free: Arc::new(Semaphore::new(at_once)),
            length,
        }
    }

    /// After `max_wait` the caller goes ahead in any case.
    pub async fn wait(&self, max_wait: Duration) -> Turn {
        let permit = timeout(max_wait, self.free.clone().acquire_owned()).await;
        let end = sleep(self.length);
        AbortOnDropHandle::new(tokio::spawn(async move {
            end.await;
            drop(permit);
        }))
    }
}
