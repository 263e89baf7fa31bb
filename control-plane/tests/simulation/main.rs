//! Drives the control plane's real core, and with it the planner, through faults, and holds each step to the rules.
//!
//! `SIM_SEED=N` replays one seed and prints its story. `SIM_SECONDS=N` tries new seeds for that long.

mod agent;
mod checker;
mod cluster;
mod delivered;
mod faults;
mod gateway;
mod rest;
mod restore;
mod runtime;
mod scenarios;
mod service;
mod store;
mod users;
mod world;

use std::{
    env, iter, panic,
    sync::atomic::{AtomicU64, Ordering},
    thread,
    time::{Duration, Instant, SystemTime},
};

const SEEDS_IN_CI: u64 = 100;
const FAILURES_FOR_EACH_CORE: usize = 4;

fn setting(name: &str) -> Option<u64> {
    env::var(name)
        .ok()
        .map(|text| text.parse().unwrap_or_else(|_| panic!("{name} must be a number")))
}

#[test]
fn seeded_faults_keep_the_rules_and_end_in_rest() {
    if let Some(seed) = setting("SIM_SEED") {
        return faults::run(seed, true);
    }
    let deadline = setting("SIM_SECONDS").map(|seconds| Instant::now() + Duration::from_secs(seconds));
    let first = deadline
        .and(SystemTime::UNIX_EPOCH.elapsed().ok())
        .map_or(0, |now| now.as_secs() * 1_000_000);
    let (next, passed) = (AtomicU64::new(first), AtomicU64::new(0));
    let is_wanted = |seed: &u64| deadline.map_or(*seed < SEEDS_IN_CI, |deadline| Instant::now() < deadline);
    let fails = |seed: &u64| {
        let has_passed = panic::catch_unwind(|| faults::run(*seed, false)).is_ok();
        passed.fetch_add(has_passed.into(), Ordering::Relaxed);
        !has_passed
    };
    let first_failures = || {
        let seeds = iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed)).take_while(is_wanted);
        seeds.filter(fails).take(FAILURES_FOR_EACH_CORE).collect::<Vec<_>>()
    };
    let failures: Vec<_> = thread::scope(|scope| {
        let cores = thread::available_parallelism().map_or(1, usize::from);
        let workers: Vec<_> = (0..cores).map(|_| scope.spawn(first_failures)).collect();
        workers.into_iter().flat_map(|worker| worker.join().unwrap()).collect()
    });
    println!("{passed:?} seeds passed, from {first} on");
    assert!(
        failures.is_empty(),
        "these seeds failed: {failures:?}. Replay one with: ./dev sim SEED"
    );
}
