//! The end-to-end tests. They run one after another inside the lab, and most of them share three clusters.
//! `./dev test` leaves out those under `extended`.

mod agent;
mod api;
mod example;
mod failover;
mod lifecycle;
mod outage;
mod stage;

use std::{
    process::ExitCode,
    sync::{Arc, OnceLock},
};

use anyhow::Result;
use futures::future::LocalBoxFuture;
use libtest_mimic::{Arguments, Trial};
use parking_lot::Mutex;
use rayfleet_lab::{Fleet, sandbox};
use rayfleet_startup::process::exit_code;
use tokio::runtime::Runtime;

use crate::stage::{Setting, Stage};

type Body = for<'a> fn(&'a mut Fleet) -> LocalBoxFuture<'a, Result<()>>;

macro_rules! tests {
    ($prefix:literal, $setting:ident: $($module:ident::$test:ident),+ $(,)?) => {
        vec![$((
            concat!("e2e::", $prefix, stringify!($module), "::", stringify!($test)),
            Setting::$setting,
            (|fleet| Box::pin($module::$test(fleet))) as Body,
        )),+]
    };
}

fn all_tests() -> Vec<(&'static str, Setting, Body)> {
    [
        tests!("", NoMembers:
            api::each_service_is_open_only_to_its_role,
            api::a_token_admits_only_whom_it_was_made_for,
            api::acknowledged_writes_survive_kill_9,
            api::an_apply_is_all_or_nothing_and_a_watch_follows_it,
            agent::a_copy_is_repaired_and_then_left_in_peace,
            agent::what_the_fleet_does_not_own_is_left_alone,
            agent::without_a_token_it_is_a_stand_alone_operator,
        ),
        tests!("", ThreeClusters:
            outage::a_control_plane_restart_disturbs_nothing_even_with_an_agent_cut_off,
            failover::a_hot_standby_loses_no_request_and_the_returning_copy_is_removed,
            failover::without_a_standby_requests_are_held_until_a_new_copy_serves,
            api::grpcurl_lists_the_api_and_reads_global_status,
        ),
        tests!("extended::", ThreeClusters:
            failover::a_warm_standby_grows_and_traffic_fails_back_after_a_partition,
            outage::a_restarted_gateway_fails_over_with_the_control_plane_dead,
            lifecycle::new_code_rolls_out_under_load_and_broken_code_stops_at_the_standby,
            lifecycle::a_deleted_head_is_replaced_and_given_the_config_again,
        ),
    ]
    .concat()
}

fn main() -> ExitCode {
    run().unwrap_or_else(|error| exit_code(Err(error)))
}

fn run() -> Result<ExitCode> {
    let arguments = Arguments { test_threads: Some(1), ..Arguments::from_args() };
    let runtime = Arc::new(Runtime::new()?);
    let stage = Arc::<OnceLock<Mutex<Stage>>>::default();
    let trials: Vec<_> = (all_tests().into_iter())
        .map(|(name, setting, body)| {
            let (runtime, stage) = (runtime.clone(), stage.clone());
            Trial::test(name, move || {
                let mut stage = stage.get().ok_or("the lab is not open")?.lock();
                runtime.block_on(stage.perform(setting, body)).map_err(|error| format!("{error:#}").into())
            })
        })
        .collect();

    if !arguments.list && trials.iter().any(|trial| !arguments.is_filtered_out(trial)) {
        let Some(folder) = sandbox::inside() else {
            return runtime.block_on(sandbox::run_again_inside(&sandbox::new_folder()?, &[]));
        };
        let opened = runtime.block_on(Stage::open(folder))?;
        stage.get_or_init(|| Mutex::new(opened));
    }
    let conclusion = libtest_mimic::run(&arguments, trials);
    Ok(if conclusion.has_failed() { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}
