//! When a member's objects change, more exactly than polling could tell.

use std::{process::Stdio, time::Duration};

use anyhow::{Context, Result};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::Child,
    sync::mpsc,
    time::{Instant, timeout},
};

use crate::Member;

const TIMEOUT: Duration = Duration::from_secs(300);
const MAX_UNREAD: usize = 100_000;

pub struct Watch {
    lines: mpsc::Receiver<(String, Instant)>,
    _kubectl: Child,
}

impl Member {
    /// Starts a watch that gives a line in kubectl's JSONPath for each object that `what` picks, and for each change of one.
    pub fn watch(&self, what: &[&str], line: &str) -> Result<Watch> {
        let mut kubectl = self.command("kubectl");
        kubectl
            .args(["get", "--watch", &format!("--output=jsonpath={line}{{'\\n'}}")])
            .args(what);
        let mut kubectl = kubectl
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .kill_on_drop(true)
            .spawn()?;
        let mut output = BufReader::new(kubectl.stdout.take().context("no pipe")?).lines();
        let (sender, lines) = mpsc::channel(MAX_UNREAD);
        tokio::spawn(async move {
            while let Ok(Some(line)) = output.next_line().await
                && sender.send((line, Instant::now())).await.is_ok()
            {}
        });
        Ok(Watch {
            lines,
            _kubectl: kubectl,
        })
    }
}

impl Watch {
    /// The next line that passes the test, and when it came.
    pub async fn until(&mut self, mut test: impl FnMut(&str) -> bool) -> Result<(String, Instant)> {
        let find = async {
            loop {
                let (line, at) = self.lines.recv().await.context("the watch has ended")?;
                if test(&line) {
                    return Ok((line, at));
                }
            }
        };
        timeout(TIMEOUT, find)
            .await
            .context("waiting for a change of an object")?
    }

    /// Waits for `count` different lines, and returns when the last one came.
    pub async fn until_distinct(&mut self, count: usize) -> Result<Instant> {
        let mut seen = std::collections::BTreeSet::new();
        Ok(self
            .until(|line| seen.insert(line.to_owned()) && seen.len() == count)
            .await?
            .1)
    }
}
