//! Running other programs.

use std::{fs::File, path::Path, process::Stdio};

use anyhow::{Context, Result, ensure};
use tokio::{
    io::AsyncWriteExt,
    process::{Child, Command},
};

pub trait Run {
    /// Runs the program and returns its output, or fails with what it printed as errors.
    fn run_with_input(&mut self, input: &str) -> impl Future<Output = Result<String>>;

    fn run(&mut self) -> impl Future<Output = Result<String>> {
        self.run_with_input("")
    }

    /// Starts the program, which appends to `log` and is killed when the result is dropped.
    fn start(&mut self, log: &Path) -> Result<Child>;
}

impl Run for Command {
    async fn run_with_input(&mut self, input: &str) -> Result<String> {
        let program = self.as_std().get_program().display().to_string();
        self.stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .kill_on_drop(true);
        let mut child = self.spawn().with_context(|| format!("starting {program}"))?;
        let mut stdin = child.stdin.take().context("no pipe")?;
        // A program that fails before it reads its input says why in its own errors.
        let (_, output) = tokio::join!(
            async move { stdin.write_all(input.as_bytes()).await },
            child.wait_with_output()
        );
        let output = output?;
        ensure!(
            output.status.success(),
            "{program}: {}: {}",
            output.status,
            String::from_utf8_lossy(&output.stderr).trim()
        );
        Ok(String::from_utf8(output.stdout)?)
    }

    fn start(&mut self, log: &Path) -> Result<Child> {
        let log = File::options().create(true).append(true).open(log)?;
        let child = self
            .stdin(Stdio::null())
            .stdout(log.try_clone()?)
            .stderr(log)
            .kill_on_drop(true)
            .spawn();
        child.with_context(|| format!("starting {}", self.as_std().get_program().display()))
    }
}
