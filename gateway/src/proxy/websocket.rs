//! Joins a client's WebSocket to a copy's.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use bytes::Bytes;
use http::Response;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use rayfleet_probe::{Health, Stream};
use tokio::{
    io::{AsyncWriteExt, copy_bidirectional},
    sync::Notify,
};
use tokio_util::io::InspectReader;

use crate::{
    listener::Client,
    message::{Body, BoxError, full_body},
    upstream::{InFlightGuard, ResponseBody},
};

pub struct Tunnel {
    pub client: Arc<Client>,
    pub client_upgrade: OnUpgrade,
    pub silence_limit: Duration,
    pub cut_streams: Arc<AtomicU64>,
}

impl Tunnel {
    /// Takes the copy's 101 response, and returns the client's.
    pub fn start(self, response: Response<ResponseBody>) -> Response<Body> {
        response.map(|body| {
            if let Some((guard, copy, first)) = body.into_upgraded() {
                tokio::spawn(self.run(guard, copy, first));
            }
            full_body("")
        })
    }

    async fn run(self, guard: InFlightGuard, copy: Stream, first: Bytes) {
        // A shutdown waits for the tunnel as long as this is held.
        let _client = self.client;
        let upstream = guard.upstream();
        // Bytes from the copy are a sign of life, whatever the probes say.
        let has_spoken = Notify::new();
        let mut copy = InspectReader::new(copy, |_| {
            if upstream.health() == Health::Unreachable {
                has_spoken.notify_one();
            }
        });
        let relay = async {
            let mut client = TokioIo::new(self.client_upgrade.await?);
            client.write_all(&first).await?;
            client.flush().await?;
            drop(first);
            Ok::<_, BoxError>(copy_bidirectional(&mut client, &mut copy).await?)
        };
        let silent = async {
            loop {
                tokio::select! {
                    () = has_spoken.notified() => {}
                    _ = upstream.clone().until_silent(self.silence_limit) => return,
                }
            }
        };
        tokio::select! {
            _ = relay => {}
            () = silent => {
                self.cut_streams.fetch_add(1, Ordering::Relaxed);
            }
        }
    }
}
