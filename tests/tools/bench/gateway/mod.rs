//! The gateway beside other proxies.

mod backend;
pub mod bare;
mod contenders;
mod measures;

use anyhow::Result;

use crate::figures::Figures;

pub async fn run(runs: u8) -> Result<()> {
    let (backend, mut figures) = (backend::start()?, Figures::default());
    for _ in 0..runs {
        let folder = tempfile::tempdir()?;
        let direct = measures::latency(backend).await?;
        // They take turns, so that a machine which slows down does so for all.
        for name in contenders::NAMES {
            let contender = contenders::start(name, folder.path(), backend).await?;
            figures.note(format!("{name}: requests a CPU-second"), measures::requests_a_cpu_second(&contender).await?);
            let [median, tail] = measures::latency(contender.address).await?;
            figures.note(format!("{name}: added at 1,000 a second, median, ms"), median - direct[0]);
            figures.note(format!("{name}: added at 1,000 a second, p99, ms"), tail - direct[1]);
            if name != contenders::BARE {
                figures.note(format!("{name}: with 5,000 streams, MiB"), measures::mib_with_streams(&contender).await?);
            }
        }
    }
    figures.print("The gateway");
    Ok(())
}
