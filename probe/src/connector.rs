//! Makes one connection, by whichever of several paths answers first.

use std::{collections::HashSet, io, net::SocketAddr, sync::Arc};

use futures::{StreamExt, stream::FuturesUnordered};
use parking_lot::Mutex;
use rayfleet_link::{self as link, Link};
use tokio::{
    net::TcpStream,
    time::{Instant, sleep, timeout},
};
use tokio_util::either::Either;

use crate::{Dialer, round_trip::RoundTrip};

/// A connection is tried this often, so that neither a lost packet nor one dead pod holds it up.
pub(crate) const ATTEMPTS: u32 = 5;
/// No more paths are tried for one connection.
const MAX_PATHS: usize = 16;

pub type Connection = Either<TcpStream, link::Stream>;

pub enum Path {
    Socket(SocketAddr),
    Link(Link, Arc<link::Target>),
}

pub struct Connector {
    pub(crate) dialer: Dialer,
    round_trip: Mutex<RoundTrip>,
}

impl Connector {
    pub fn new(dialer: Dialer) -> Self {
        Self {
            dialer,
            round_trip: Mutex::default(),
        }
    }

    pub(crate) fn round_trip(&self) -> RoundTrip {
        *self.round_trip.lock()
    }

    async fn connect(&self, path: &Path) -> io::Result<Connection> {
        let started = Instant::now();
        let connection = match path {
            Path::Socket(address) => Either::Left(self.dialer.connect_tcp(*address).await?),
            Path::Link(link, target) => Either::Right(link.open(target).await?),
        };
        self.round_trip.lock().record(started.elapsed());
        Ok(connection)
    }

    /// Takes the paths in turn. Fails once each of them has refused an attempt.
    pub async fn connect_to_any(&self, paths: &[Path]) -> io::Result<Connection> {
        let paths = &paths[..paths.len().min(MAX_PATHS)];
        let round_trip = self.round_trip();
        let attempt = async |index: usize, number: u32| {
            if number > 0 {
                sleep(round_trip.attempt_delay(number)).await;
            }
            self.connect(&paths[index]).await.map_err(|cause| (index, cause))
        };
        let turns = (0..paths.len()).cycle().take(paths.len().max(ATTEMPTS as usize));
        let mut attempts = FuturesUnordered::new();
        for (index, number) in turns.zip(0..) {
            attempts.push(attempt(index, number));
        }
        let first_success = async {
            let mut refused = HashSet::new();
            while let Some(outcome) = attempts.next().await {
                match outcome {
                    Ok(connection) => return Ok(connection),
                    Err((index, cause)) => {
                        refused.insert(index);
                        if refused.len() == paths.len() {
                            return Err(cause);
                        }
                    }
                }
            }
            Err(io::ErrorKind::NotFound.into())
        };
        timeout(round_trip.connect_timeout(), first_success).await?
    }
}
