//! Resolves one host name in the background, so that a slow or silent name server delays no connection.

use std::{
    io::{self, ErrorKind},
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use futures::{FutureExt, future::BoxFuture};
use tokio::{
    net::lookup_host,
    sync::watch,
    time::{Instant, timeout},
};

use crate::dialer::is_out_of_files;

const REFRESH_AFTER: Duration = Duration::from_secs(5);
/// After this long without a lookup the address may be somebody else's, so a caller waits a little for a new one.
const DOUBTFUL_AFTER: Duration = Duration::from_secs(90);
const DOUBTFUL_WAIT: Duration = Duration::from_secs(1);
const FIRST_LOOKUP_WAIT: Duration = Duration::from_secs(3);

type Lookup = fn(String, u16) -> BoxFuture<'static, io::Result<Vec<SocketAddr>>>;

pub enum Resolver {
    Ip(SocketAddr),
    Name(Arc<Name>),
}

pub struct Name {
    host: String,
    port: u16,
    lookup: Lookup,
    state: watch::Sender<State>,
}

#[derive(Default)]
struct State {
    /// From the last lookup that succeeded.
    addresses: Vec<SocketAddr>,
    /// The last lookup failed because this machine has run out of files, which says nothing of the name.
    local_error: Option<i32>,
    last_finished: Option<Instant>,
    is_looking_up: bool,
}

impl Resolver {
    pub fn new(host: &str, port: u16) -> Self {
        Self::with_lookup(host, port, |host, port| {
            async move { Ok(lookup_host((host, port)).await?.collect()) }.boxed()
        })
    }

    fn with_lookup(host: &str, port: u16, lookup: Lookup) -> Self {
        match host.parse::<IpAddr>() {
            Ok(ip) => Self::Ip((ip, port).into()),
            Err(_) => Self::Name(Arc::new(Name {
                host: host.to_owned(),
                port,
                lookup,
                state: watch::Sender::default(),
            })),
        }
    }

    /// At least one address. They are the last good ones for as long as lookups fail.
    pub async fn addresses(&self) -> io::Result<Vec<SocketAddr>> {
        match self {
            Self::Ip(address) => Ok(vec![*address]),
            Self::Name(name) => name.addresses().await,
        }
    }
}

impl Name {
    async fn addresses(self: &Arc<Self>) -> io::Result<Vec<SocketAddr>> {
        let mut patience = Duration::ZERO;
        self.state.send_modify(|state| {
            let age = state.last_finished.map_or(Duration::MAX, |at| at.elapsed());
            let has_none = state.addresses.is_empty();
            if has_none {
                patience = FIRST_LOOKUP_WAIT;
            } else if age >= DOUBTFUL_AFTER {
                patience = DOUBTFUL_WAIT;
            }
            if !state.is_looking_up && (has_none || age >= REFRESH_AFTER) {
                state.is_looking_up = true;
                tokio::spawn(self.clone().refresh());
            }
        });
        if !patience.is_zero() {
            let mut state = self.state.subscribe();
            let _ = timeout(patience, state.wait_for(|state| !state.is_looking_up)).await;
        }
        let state = self.state.borrow();
        match state.local_error {
            _ if !state.addresses.is_empty() => Ok(state.addresses.clone()),
            Some(code) => Err(io::Error::from_raw_os_error(code)),
            None => Err(io::Error::new(ErrorKind::NotFound, "the name has no address")),
        }
    }

    async fn refresh(self: Arc<Self>) {
        let outcome = (self.lookup)(self.host.clone(), self.port).await;
        self.state.send_modify(|state| {
            state.is_looking_up = false;
            state.last_finished = Some(Instant::now());
            state.local_error = None;
            match outcome {
                Ok(addresses) if !addresses.is_empty() => state.addresses = addresses,
                Err(cause) if is_out_of_files(&cause) => state.local_error = cause.raw_os_error(),
                _ => tracing::debug!(host = self.host, "a name cannot be resolved"),
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use tokio::time::sleep;

    use super::*;

    thread_local! {
        /// The last byte of the name's address, or `None` while the name server is silent.
        static ANSWER: Cell<Option<u8>> = const { Cell::new(None) };
        static LOOKUPS: Cell<u32> = const { Cell::new(0) };
    }

    fn resolver() -> Resolver {
        Resolver::with_lookup("east.example.test", 80, |_, port| {
            LOOKUPS.set(LOOKUPS.get() + 1);
            let answer = ANSWER.get();
            async move {
                sleep(Duration::from_millis(if answer.is_some() { 10 } else { 10_000 })).await;
                Ok(vec![([192, 0, 2, answer.ok_or(ErrorKind::TimedOut)?], port).into()])
            }
            .boxed()
        })
    }

    /// The address, and how many milliseconds the caller waited for it.
    async fn ask(resolver: &Resolver) -> (String, u128) {
        let started = Instant::now();
        let addresses = resolver.addresses().await.unwrap();
        (addresses[0].ip().to_string(), started.elapsed().as_millis())
    }

    #[tokio::test(start_paused = true)]
    async fn a_silent_name_server_delays_nobody_and_the_last_address_is_kept() {
        let resolver = resolver();
        ANSWER.set(Some(1));
        assert_eq!(ask(&resolver).await, ("192.0.2.1".into(), 10));
        ANSWER.set(None);
        for _ in 0..300 {
            sleep(Duration::from_secs(1)).await;
            assert_eq!(ask(&resolver).await, ("192.0.2.1".into(), 0));
        }
        assert!(LOOKUPS.get() <= 21, "only one lookup may run at a time");
    }

    #[tokio::test(start_paused = true)]
    async fn a_new_address_is_followed_and_an_old_one_is_checked_before_it_is_used() {
        let resolver = resolver();
        ANSWER.set(Some(1));
        ask(&resolver).await;
        ANSWER.set(Some(2));
        sleep(REFRESH_AFTER).await;
        assert_eq!(ask(&resolver).await, ("192.0.2.1".into(), 0));
        sleep(Duration::from_secs(1)).await;
        assert_eq!(ask(&resolver).await, ("192.0.2.2".into(), 0));
        ANSWER.set(Some(3));
        sleep(DOUBTFUL_AFTER).await;
        assert_eq!(ask(&resolver).await, ("192.0.2.3".into(), 10));
    }

    #[tokio::test(start_paused = true)]
    async fn a_name_that_has_never_resolved_is_not_found() {
        assert_eq!(resolver().addresses().await.unwrap_err().kind(), ErrorKind::NotFound);
    }
}
