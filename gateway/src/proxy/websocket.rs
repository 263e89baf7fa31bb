//! Joins a client's WebSocket to a copy's.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use http::Response;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::copy_bidirectional;

use crate::{
    listener::Client,
    message::{Body, full_body},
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
    pub fn start(self, mut response: Response<ResponseBody>) -> Response<Body> {
        let copy_upgrade = hyper::upgrade::on(&mut response);
        let (head, body) = response.into_parts();
        tokio::spawn(self.run(copy_upgrade, body.into_guard()));
        Response::from_parts(head, full_body(""))
    }

    async fn run(self, copy_upgrade: OnUpgrade, guard: InFlightGuard) {
        // A shutdown waits for the tunnel as long as this is held.
        let _client = self.client;
        let Ok((client, copy)) = tokio::try_join!(self.client_upgrade, copy_upgrade) else {
            return;
        };
        let mut client = TokioIo::new(client);
        let mut copy = TokioIo::new(copy);
        tokio::select! {
            _ = copy_bidirectional(&mut client, &mut copy) => {}
            _ = guard.upstream().clone().until_silent(self.silence_limit) => {
                self.cut_streams.fetch_add(1, Ordering::Relaxed);
            }
        }
    }
}
