use std::{sync::Arc, time::Duration};

use rand::{Rng, SeedableRng, rngs::StdRng};
use tokio::time::Instant;

use super::{EVIDENCE, FORGET_AFTER, OutlierDetector, SUSPECT_AFTER, Standing};

/// Twenty requests a second, which go to `a`, or to `a` and `b` at random while `a` is a suspect.
struct Service {
    detector: OutlierDetector,
    now: Instant,
    rng: StdRng,
    failures: u32,
}

impl Service {
    fn new() -> Self {
        Self {
            detector: OutlierDetector::default(),
            now: Instant::now(),
            rng: StdRng::seed_from_u64(1),
            failures: 0,
        }
    }

    fn standing(&self) -> Standing {
        self.detector.standing("a")
    }

    /// `error_rates` are those of `a` and `b`.
    fn request(&mut self, error_rates: [f64; 2]) {
        self.now += Duration::from_millis(50);
        let goes_to_b = match self.standing() {
            Standing::Good => false,
            Standing::Suspect => self.rng.random(),
            Standing::Outlier | Standing::Failing => self.detector.take_trial(self.now).is_none(),
        };
        let member = Arc::from(if goes_to_b { "b" } else { "a" });
        let before = [self.standing(), self.detector.standing("b")];
        let has_changed = if self.rng.random_bool(error_rates[usize::from(goes_to_b)]) {
            self.failures += 1;
            self.detector.record_failure(&member, self.now, self.now)
        } else {
            self.detector.record_success(&member, Duration::ZERO, self.now)
        };
        assert_eq!(has_changed, [self.standing(), self.detector.standing("b")] != before);
    }

    /// Returns the number of requests that it took.
    fn run_until(&mut self, standing: Standing, error_rates: [f64; 2]) -> u32 {
        let mut requests = 0;
        while self.standing() != standing {
            self.request(error_rates);
            requests += 1;
            assert!(requests < 2000, "it stays {:?}", self.standing());
        }
        requests
    }
}

#[test]
fn a_copy_that_only_errs_beside_a_good_one_is_ejected_and_later_reported() {
    let mut service = Service::new();
    assert_eq!(service.run_until(Standing::Suspect, [1.0, 0.0]), SUSPECT_AFTER);
    assert!(service.run_until(Standing::Outlier, [1.0, 0.0]) < 4 * EVIDENCE);
    assert_eq!(service.run_until(Standing::Failing, [1.0, 0.0]), 5 * 20);
}

#[test]
fn it_is_found_even_if_the_other_copy_errs_now_and_then() {
    Service::new().run_until(Standing::Failing, [1.0, 0.1]);
}

#[test]
fn bad_requests_never_eject_a_copy_whatever_their_share() {
    for share in [0.1, 0.5, 0.6, 0.9, 1.0] {
        let mut service = Service::new();
        for _ in 0..50_000 {
            service.request([share; 2]);
            assert!(
                matches!(service.standing(), Standing::Good | Standing::Suspect),
                "{share}"
            );
        }
    }
}

#[test]
fn successes_after_a_burst_of_bad_requests_do_not_count_against_the_other_copy() {
    let mut service = Service::new();
    for rate in [1.0, 0.0] {
        for _ in 0..100 {
            service.request([rate; 2]);
        }
    }
    assert_eq!(service.standing(), Standing::Good);
    assert_eq!(service.detector.standing("b"), Standing::Suspect);
}

#[test]
fn trials_become_rare_and_one_success_ends_the_ejection() {
    let mut service = Service::new();
    service.run_until(Standing::Outlier, [1.0, 0.0]);
    service.failures = 0;
    for _ in 0..600 * 20 {
        service.request([1.0, 0.0]);
        assert!(!service.detector.forget_old_failures(service.now));
    }
    assert!((30..40).contains(&service.failures), "{}", service.failures);
    assert!(service.run_until(Standing::Good, [0.0; 2]) <= 30 * 20);
}

#[test]
fn without_requests_an_ejection_ends_by_itself() {
    let mut service = Service::new();
    service.run_until(Standing::Failing, [1.0, 0.0]);
    assert!(service.detector.forget_old_failures(service.now + FORGET_AFTER));
    assert_eq!(service.standing(), Standing::Good);
}

#[test]
fn a_burst_of_long_requests_does_not_eject_the_copy_that_it_has_filled() {
    let Service {
        mut detector,
        now: sent,
        ..
    } = Service::new();
    let [a, b] = ["a", "b"].map(Arc::from);
    for tick in 0..100 {
        let now = sent + Duration::from_millis(3000 + 50 * tick);
        detector.record_failure(&a, sent, now);
        detector.record_success(&b, Duration::ZERO, now);
    }
    assert_eq!(detector.standing("a"), Standing::Suspect);
}
