//! `./dev bench`: rayfleet beside its peers, on loopback. `docs/performance.md` has the method.

mod backend;
mod contenders;
mod measures;
mod pretender;
mod scale;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use rayfleet_startup::process::exit_code;

const RUNS: usize = 5;

#[derive(Parser)]
#[command(name = "./dev bench", bin_name = "./dev bench")]
enum Benchmark {
    /// The gateway beside HAProxy and nginx
    Gateway,
    /// The control plane and a gateway, with many pretended members
    Scale(scale::Scale),
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    exit_code(match Benchmark::parse() {
        Benchmark::Gateway => gateway().await,
        Benchmark::Scale(options) => scale::run(options).await,
    })
}

/// The median, and the range.
fn summary(mut values: Vec<f64>, digits: usize) -> String {
    values.sort_by(f64::total_cmp);
    format!("{:.digits$} ({:.digits$} to {:.digits$})", values[values.len() / 2], values[0], values[values.len() - 1])
}

async fn gateway() -> Result<()> {
    rlimit::increase_nofile_limit(u64::MAX)?;
    let (folder, backend) = (tempfile::tempdir()?, backend::start()?);
    let contenders = contenders::start(folder.path(), backend).await?;
    let mut figures = vec![[const { Vec::new() }; 3]; contenders.len()];
    // They take turns, so that a machine which slows down does so for all.
    for run in 1..=RUNS {
        eprintln!("==> Run {run} of {RUNS}");
        let direct = measures::latency(backend).await?;
        for (contender, [rates, medians, tails]) in contenders.iter().zip(&mut figures) {
            rates.push(measures::requests_a_cpu_second(contender).await?);
            let [median, tail] = measures::latency(contender.address).await?;
            medians.push(median - direct[0]);
            tails.push(tail - direct[1]);
        }
    }
    println!(
        "| | Requests a CPU-second | Added at 1,000/s: median, ms | p99, ms | MiB with {} streams |",
        measures::STREAMS
    );
    println!("|---|---|---|---|---|");
    for (contender, [rates, medians, tails]) in contenders.iter().zip(figures) {
        let (rate, median, tail) = (summary(rates, 0), summary(medians, 2), summary(tails, 2));
        println!(
            "| {} | {rate} | {median} | {tail} | {} |",
            contender.name,
            measures::mib_with_streams(contender).await?
        );
    }
    Ok(())
}
