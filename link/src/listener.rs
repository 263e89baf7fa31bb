//! Accepts the fleet's peers on a port that strangers can reach too.

use std::sync::Arc;

use rayfleet_startup::{listen, strangers::Strangers};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::Semaphore,
};

use crate::{Session, Trust};

const MAX_CONNECTIONS: usize = 50_000;
const MAX_HANDSHAKES: usize = 2048;

/// Runs `serve` in a task of its own for each peer that proves who it is. Dropping this only stops the accepting.
pub async fn accept_peers<F>(
    listener: TcpListener,
    trust: Arc<Trust>,
    serve: impl Fn(Session<TcpStream>) -> F + Clone + Send + 'static,
) where
    F: Future<Output = ()> + Send,
{
    let strangers = Strangers::new(MAX_HANDSHAKES);
    let on_connection = move |stream: TcpStream, address, permit| {
        let stranger = strangers.arrive();
        let trust = trust.clone();
        let serve = serve.clone();
        tokio::spawn(async move {
            let _permit = permit;
            let _ = stream.set_nodelay(true);
            let outcome = stranger.unless_evicted(trust.accept(stream)).await;
            drop(stranger);
            match outcome {
                Some(Ok(session)) => serve(session).await,
                Some(Err(cause)) => tracing::debug!(%address, %cause, "refused a connection"),
                None => {}
            }
        });
    };
    listen::accept(listener, Arc::new(Semaphore::new(MAX_CONNECTIONS)), on_connection).await;
}
