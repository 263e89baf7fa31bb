//! What a process takes of the machine.

use std::{fs, path::PathBuf};

use anyhow::{Context, Result};
use tokio::process::Child;

pub struct Usage(PathBuf);

impl Usage {
    pub fn of(process: &Child) -> Result<Self> {
        process.id().map(Self::of_id).context("it has ended")
    }

    pub(crate) fn of_id(id: u32) -> Self {
        Self(format!("/proc/{id}").into())
    }

    /// Resident memory.
    pub fn mib(&self) -> Result<f64> {
        self.memory("VmRSS:")
    }

    /// The part of the resident memory which is code, and which the kernel can drop and read again.
    pub fn file_mib(&self) -> Result<f64> {
        self.memory("RssFile:")
    }

    pub fn peak_mib(&self) -> Result<f64> {
        self.memory("VmHWM:")
    }

    fn memory(&self, field: &str) -> Result<f64> {
        let status = fs::read_to_string(self.0.join("status"))?;
        let line = status
            .lines()
            .find_map(|line| line.strip_prefix(field))
            .context("it has ended")?;
        Ok(line.trim_end_matches("kB").trim().parse::<f64>()? / 1024.0)
    }

    /// CPU time in user and kernel mode together, with the threads that have ended.
    pub fn cpu_seconds(&self) -> Result<f64> {
        const TICKS_A_SECOND: f64 = 100.0;
        let stat = fs::read_to_string(self.0.join("stat"))?;
        let times = stat.rsplit(") ").next().unwrap_or_default().split(' ').skip(11).take(2);
        Ok(times.map(str::parse::<f64>).sum::<Result<f64, _>>()? / TICKS_A_SECOND)
    }
}
