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
                    loads::mib_with_streams(&proxy).await?,
                );
            }
        }
    }
    figures.print("The gateway");
    Ok(())
}
