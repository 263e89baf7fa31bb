//! The gateway beside other proxies.

mod backend;
pub mod bare;
mod loads;
mod proxies;

use anyhow::Result;

use crate::figures::Figures;

pub async fn run(runs: u8) -> Result<()> {
    let (backend, mut figures) = (backend::start()?, Figures::default());
    for _ in 0..runs {
        let folder = tempfile::tempdir()?;
        let direct = loads::latency(backend).await?;
        // The proxies take turns, so that a machine which slows down does so for all.
        for name in proxies::NAMES {
            let proxy = proxies::start(name, folder.path(), backend).await?;
            figures.record(
                format!("{name}: requests a CPU-second"),
                loads::requests_a_cpu_second(&proxy).await?,
            );
            let [median, tail] = loads::latency(proxy.address).await?;
            figures.record(
                format!("{name}: added at 1,000 a second, median, ms"),
                median - direct[0],
            );
            figures.record(format!("{name}: added at 1,000 a second, p99, ms"), tail - direct[1]);
            if name != proxies::BARE {
                figures.record(
                    format!("{name}: with 5,000 streams, MiB"),
                    loads::mib_with_streams(&proxy, backend::STREAM_PATH).await?,
                );
            }
        }
    }
    figures.print("The gateway");
    Ok(())
}

/// The same token streams, read by the gateway and only passed on by the others.
pub async fn run_token_streams(runs: u8) -> Result<()> {
    let (backend, mut figures) = (backend::start()?, Figures::default());
    for _ in 0..runs {
        for name in [proxies::RESUMING, "rayfleet", "HAProxy", "nginx"] {
            let folder = tempfile::tempdir()?;
            let proxy = proxies::start(name, folder.path(), backend).await?;
            figures.record(
                format!("{name}: token events a CPU-second"),
                loads::events_a_cpu_second(&proxy).await?,
            );
            figures.record(
                format!("{name}: with 5,000 streams, MiB"),
                loads::mib_with_streams(&proxy, backend::SLOW_CHAT_PATH).await?,
            );
        }
    }
    figures.print("Token streams through a proxy");
    Ok(())
}
