//! Replicas against a scripted API server, on a paused clock.

use std::{sync::Arc, time::Duration};

use http::{Method, StatusCode};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::time::{Instant, timeout};

use super::{LEASE_DURATION, LeaderElection, LeadershipState, RENEW_DEADLINE, RETRY_PERIOD};
use crate::fakes::{self, Call, Reply};

#[derive(Clone, Default)]
struct Cluster(Arc<Mutex<Stored>>);

#[derive(Default)]
struct Stored {
    lease: Option<Value>,
    version: u32,
    /// The replica whose requests get no answer.
    cut_off: Option<&'static str>,
    /// Somebody else changes the Lease between each read and write.
    is_contended: bool,
}

impl Stored {
    fn answer(&mut self, replica: &str, Call { method, mut body, .. }: Call) -> Reply {
        if self.cut_off == Some(replica) {
            return Reply::Never;
        }
        if method == Method::GET {
            return self
                .lease
                .clone()
                .map_or(Reply::Error(StatusCode::NOT_FOUND), Reply::Object);
        }
        let version = self.lease.as_ref().map(|lease| &lease["metadata"]["resourceVersion"]);
        if self.is_contended || version != body["metadata"].get("resourceVersion") {
            return Reply::Error(StatusCode::CONFLICT);
        }
        self.version += 1;
        body["metadata"]["resourceVersion"] = json!(self.version.to_string());
        Reply::Object(self.lease.insert(body).clone())
    }
}

impl Cluster {
    fn start(&self, replica: &'static str) -> LeaderElection {
        let stored = self.0.clone();
        LeaderElection::start(
            &fakes::client(move |call| stored.lock().answer(replica, call)),
            replica.to_owned(),
        )
    }

    async fn start_leader(&self, replica: &'static str) -> LeaderElection {
        let election = self.start(replica);
        until(&election, |state| state.is_leading).await.unwrap();
        election
    }
}

/// `None` if that does not happen in five minutes.
async fn until(election: &LeaderElection, test: impl Fn(&LeadershipState) -> bool) -> Option<LeadershipState> {
    let mut states = election.states();
    Some(
        *timeout(Duration::from_secs(300), states.wait_for(test))
            .await
            .ok()?
            .unwrap(),
    )
}

#[tokio::test(start_paused = true)]
async fn a_lease_that_is_renewed_is_never_taken() {
    let cluster = Cluster::default();
    let first = cluster.start_leader("first").await;
    let second = cluster.start("second");
    let (lost, taken) = tokio::join!(until(&first, |it| !it.is_leading), until(&second, |it| it.is_leading));
    assert!(lost.is_none() && taken.is_none());
}

#[tokio::test(start_paused = true)]
async fn a_leader_that_is_cut_off_stops_before_another_starts_and_then_learns_of_it() {
    let cluster = Cluster::default();
    let first = cluster.start_leader("first").await;
    let renewed = Instant::now();
    cluster.0.lock().cut_off = Some("first");
    let second = cluster.start("second");

    let stopped = until(&first, |it| !it.is_leading).await.unwrap();
    assert_eq!(renewed.elapsed().as_secs(), RENEW_DEADLINE.as_secs());
    assert!(stopped.is_api_unreachable && !stopped.was_replaced && !second.states().borrow().is_leading);
    until(&second, |it| it.is_leading).await.unwrap();
    assert!((LEASE_DURATION..LEASE_DURATION + RETRY_PERIOD).contains(&renewed.elapsed()));

    cluster.0.lock().cut_off = None;
    assert!(!until(&first, |it| it.was_replaced).await.unwrap().is_leading);
}

#[tokio::test(start_paused = true)]
async fn a_conflict_renews_nothing_and_is_no_outage() {
    let cluster = Cluster::default();
    let first = cluster.start_leader("first").await;
    cluster.0.lock().is_contended = true;
    assert!(!until(&first, |it| !it.is_leading).await.unwrap().is_api_unreachable);
    cluster.0.lock().is_contended = false;
    assert!(!until(&first, |it| it.is_leading).await.unwrap().was_replaced);
}

#[tokio::test(start_paused = true)]
async fn nobody_waits_for_a_released_lease_or_for_its_own() {
    let cluster = Cluster::default();
    let started = Instant::now();
    cluster.start_leader("first").await.release().await;
    cluster.start_leader("second").await.task.abort();
    let _restarted = cluster.start_leader("second").await;
    assert!(started.elapsed() < RETRY_PERIOD);

    cluster.start("third").release().await;
    assert_eq!(
        cluster.0.lock().lease.as_ref().unwrap()["spec"]["holderIdentity"],
        "second"
    );
}

#[tokio::test(start_paused = true)]
async fn one_failed_request_is_no_outage() {
    let cluster = Cluster::default();
    let first = cluster.start_leader("first").await;
    cluster.0.lock().cut_off = Some("first");
    let mend_after_one_request = async {
        tokio::time::sleep(RETRY_PERIOD * 3 / 2).await;
        cluster.0.lock().cut_off = None;
    };
    let (outage, ()) = tokio::join!(until(&first, |it| it.is_api_unreachable), mend_after_one_request);
    assert!(outage.is_none());
}
