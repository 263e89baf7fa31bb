//! Which copy gets a request.

use std::{collections::BTreeSet, time::Duration};

use rand::{SeedableRng, rngs::StdRng};
use rayfleet_probe::Health;
use rayfleet_proto::{Route, ServiceRef, StreamRoutesResponse, Tier};
use tokio::time::Instant;

use super::{
    harness::{Gateway, advance_time, outcome, request, route, until},
    mock_copy::{Behaviour::*, MockCopy},
};
use crate::{
    balance::{Balancer, Eligibility, RAMP_UP_TIME, tests::GET},
    control::report,
    proxy::snapshot,
    upstream::{MAX_CONNECTION_AGE, MAX_IDLE_TIME},
};

/// Two primaries, in the regions `near` and `far`.
fn two_regions(copies: [&MockCopy; 2], weights: [u32; 2]) -> Route {
    let mut route = route(&copies);
    for ((backend, region), weight) in route.backends.iter_mut().zip(["near", "far"]).zip(weights) {
        (backend.tier, backend.region, backend.weight) = (Tier::Primary.into(), region.into(), weight);
    }
    route
}

/// The first copy's share of many choices, in percent.
fn first_share(gateway: &Gateway) -> usize {
    let route = gateway.service().route();
    let candidates = snapshot::candidates(&route, route.applications.rest(), Instant::now());
    let balancer = Balancer {
        candidates: &candidates,
        locality: gateway.proxy.options.locality(&route),
    };
    let mut rng = StdRng::seed_from_u64(1);
    let mut choose = || balancer.choose(&GET, |_| Eligibility::Preferred, &mut rng).unwrap();
    let count = (0..20_000).filter(|_| choose() == 0).count();
    count / 200
}

#[tokio::test]
async fn a_drain_beats_binding_weights_which_beat_the_region() {
    let (near, far) = (MockCopy::start(Echo).await, MockCopy::start(Echo).await);
    let mut route = two_regions([&near, &far], [10, 90]);
    let gateway = Gateway::start_with(&["--region=near"], route.clone()).await;
    assert_eq!(first_share(&gateway), 100);
    route.binding_weights = true;
    gateway.set(route.clone());
    assert!((8..12).contains(&first_share(&gateway)));
    route.backends[0].set_tier(Tier::Standby);
    gateway.set(route);
    assert_eq!(first_share(&gateway), 0);
}

#[tokio::test]
async fn requests_spill_out_of_a_region_that_is_full_or_busy_or_failing() {
    let (near, far) = (MockCopy::start(Hang).await, MockCopy::start(Echo).await);
    let flags = ["--region=near", "--spill-above=2"];
    let gateway = Gateway::start_with(&flags, two_regions([&near, &far], [50, 50])).await;
    let sent = [(); 2].map(|()| gateway.send(request("POST", &[], "")));
    until(|| near.count() == 2).await;
    assert_eq!(gateway.outcome_of(request("GET", &[], "")).await, "200 1");

    near.switch_to(Busy);
    for request in sent {
        assert_eq!(outcome(request).await, "503 0");
    }
    assert_eq!(first_share(&gateway), 0);
    until(|| gateway.upstream(0).outcomes.lock().busy_at(Instant::now()).is_none()).await;
    assert_eq!(first_share(&gateway), 100);
    near.switch_to(DropConnections);
    until(|| gateway.upstream(0).health().is_unhealthy()).await;
    assert_eq!(first_share(&gateway), 0);
}

#[tokio::test]
async fn a_copy_that_has_recovered_is_ramped_up_and_its_standby_counts_as_in_use_meanwhile() {
    let (first, second) = (MockCopy::start(Echo).await, MockCopy::start(Echo).await);
    let gateway = Gateway::start(route(&[&first, &second])).await;
    first.switch_to(DropConnections);
    until(|| gateway.upstream(0).prober.status().failing).await;
    assert_eq!(gateway.draining().len(), 1);
    first.switch_to(Echo);
    until(|| gateway.upstream(0).health() == Health::Healthy).await;
    advance_time(RAMP_UP_TIME / 10).await;
    // Real time passes too, so the share is held to the ramp's height just before and after it is measured.
    let recovered_at = gateway.upstream(0).prober.status().recovered_at.unwrap();
    let ramp_percent = || (recovered_at.elapsed().div_duration_f64(RAMP_UP_TIME) * 100.0) as usize;
    let lowest = ramp_percent() - 2;
    let share = first_share(&gateway);
    assert!(
        (lowest..=ramp_percent() + 2).contains(&share),
        "{share}% is not near {lowest}% and a little more"
    );
    assert_eq!(gateway.draining().len(), 1);
    advance_time(RAMP_UP_TIME).await;
    assert_eq!((first_share(&gateway), gateway.draining().len()), (100, 0));
}

#[tokio::test]
async fn a_connection_to_a_copy_is_used_again_until_it_is_old_or_has_been_idle() {
    let copy = MockCopy::start(EchoKeepAlive).await;
    let gateway = Gateway::start(route(&[&copy])).await;
    let connections_after = async |pause| {
        advance_time(pause).await;
        assert_eq!(gateway.outcome_of(request("POST", &[], "a")).await, "200 0");
        let received = copy.received.borrow();
        received
            .iter()
            .map(|head| head.lines().last())
            .collect::<BTreeSet<_>>()
            .len()
    };
    assert_eq!(connections_after(Duration::ZERO).await, 1);
    assert_eq!(connections_after(Duration::ZERO).await, 1);
    assert_eq!(connections_after(MAX_IDLE_TIME).await, 2);
    let mut connections = 0;
    for _ in 0..MAX_CONNECTION_AGE.as_secs() {
        connections = connections_after(Duration::from_secs(1)).await;
    }
    assert_eq!(connections, 3);
}

#[tokio::test]
async fn a_copy_that_is_asleep_gets_no_request_although_it_passes_its_probes() {
    let copy = MockCopy::start(Echo).await;
    let mut route = Route {
        hold_millis: 50,
        ..route(&[&copy])
    };
    (route.backends[0].tier, route.backends[0].wake_address) = (Tier::Asleep.into(), "https://agent.invalid:1".into());
    assert_eq!(
        Gateway::start(route).await.outcome_of(request("GET", &[], "")).await,
        "503 NoCopyServing"
    );
}

#[tokio::test]
async fn an_ingress_with_nothing_behind_it_is_tried_only_if_there_is_no_standby_to_wake() {
    let (ingress, standby) = (MockCopy::start(Echo).await, MockCopy::start(Echo).await);
    let mut route = route(&[&ingress, &standby]);
    (route.backends[1].tier, route.backends[1].wake_address) = (Tier::Asleep.into(), "https://agent.invalid:1".into());
    let gateway = Gateway::start(route.clone()).await;
    ingress.switch_to(EmptyIngress);
    until(|| gateway.upstream(0).prober.status().got_error).await;
    let held = gateway.send_until_held(request("GET", &[], "")).await;
    assert_eq!(ingress.count(), 0);
    route.backends.pop();
    gateway.set(route);
    assert_eq!(outcome(held).await, "503 0");
}

#[tokio::test]
async fn a_copy_that_lost_its_traffic_is_reported_as_draining_until_its_requests_end() {
    let copy = MockCopy::start(Hang).await;
    let gateway = Gateway::start(route(&[&copy])).await;
    let sent = gateway.send(request("POST", &[], "long"));
    until(|| copy.count() == 1).await;
    assert_eq!(gateway.draining().len(), 0);
    let mut demoted = route(&[&copy]);
    demoted.backends[0].set_tier(Tier::Standby);
    for route in [demoted, route(&[])] {
        gateway.set(route);
        assert_eq!(gateway.draining().len(), 1);
    }
    copy.switch_to(Echo);
    assert_eq!(outcome(sent).await, "200 0");
    until(|| gateway.draining().is_empty()).await;
}

#[tokio::test]
async fn only_requests_keep_a_copy_draining() {
    let copy = MockCopy::start(Echo).await;
    let mut demoted = route(&[&copy]);
    demoted.backends[0].set_tier(Tier::Standby);
    let gateway = Gateway::start(demoted).await;
    // As a scrape of the metrics or a wake does.
    let _other_reference = gateway.upstream(0);
    assert_eq!(gateway.draining(), []);
    gateway.set(route(&[]));
    assert_eq!(gateway.draining(), []);
}

#[tokio::test]
async fn each_answer_is_reported_once_even_after_the_service_was_idle() {
    let copy = MockCopy::start(Echo).await;
    let gateway = Gateway::start(route(&[&copy])).await;
    let take_counts = || {
        let answers = report::take_usage(&gateway.table.changes).answers;
        answers
            .iter()
            .map(|count| (count.answers, count.errors))
            .collect::<Vec<_>>()
    };
    assert_eq!(take_counts(), []);
    assert_eq!(gateway.outcome_of(request("GET", &[], "")).await, "200 0");
    copy.switch_to(Fail);
    assert_eq!(gateway.outcome_of(request("GET", &[], "")).await, "500 0");
    assert_eq!(take_counts(), [(2, 1)]);
    assert_eq!(take_counts(), []);
}

#[tokio::test]
async fn a_services_own_host_comes_before_one_that_another_has_declared() {
    let gateway = Gateway::start_empty(&[], None).await;
    let other = ServiceRef::new("dev", "mine");
    let declaring = Route {
        service: Some(other.clone()),
        ..route(&[])
    };
    for (routes, removed) in [
        (vec![declaring.clone(), route(&[])], Vec::new()),
        (vec![declaring], Vec::new()),
        (Vec::new(), vec![other]),
    ] {
        gateway.table.apply(StreamRoutesResponse {
            routes,
            removed,
            ..Default::default()
        });
        assert_eq!(gateway.service().name, ServiceRef::new("ml", "chat"));
    }
}
