//! The control plane's REST routes, as `curl` sees them.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use rayfleet_lab::{Fleet, Run};
use serde_json::Value;
use tokio::process::Command;

#[derive(Clone)]
pub struct Curl<'a> {
    fleet: &'a Fleet,
    certificates: PathBuf,
    flags: Vec<String>,
}

impl<'a> Curl<'a> {
    pub async fn anonymous(fleet: &'a Fleet) -> Result<Self> {
        Ok(Self {
            fleet,
            certificates: fleet.certificates().await?,
            flags: Vec::new(),
        })
    }

    pub fn with(&self, flags: &[&str]) -> Self {
        Self {
            flags: self
                .flags
                .iter()
                .cloned()
                .chain(flags.iter().map(ToString::to_string))
                .collect(),
            ..self.clone()
        }
    }

    pub fn as_admin(&self) -> Self {
        self.with(&["--cert", "tls.crt", "--key", "tls.key"])
    }

    pub async fn as_role(&self, role: &str, namespace: &str) -> Result<Self> {
        Ok(self.with(&["--oauth2-bearer", &self.fleet.api_token(role, role, namespace).await?]))
    }

    /// `request` is `METHOD PATH`.
    pub fn command(&self, request: &str) -> Command {
        let ((method, path), mut curl) = (
            request.split_once(' ').unwrap_or_default(),
            self.fleet.lab.command("curl"),
        );
        curl.current_dir(&self.certificates)
            .args(["--silent", "--show-error", "--no-buffer", "--cacert", "ca.crt"])
            .args(&self.flags);
        curl.args([
            "--request",
            method,
            &format!("https://{}{path}", self.fleet.control_plane.address),
        ]);
        curl
    }

    /// An empty body is not sent.
    pub async fn send(&self, request: &str, body: impl ToString) -> Result<(u16, Value)> {
        let (mut curl, body) = (self.command(request), body.to_string());
        curl.args(["--write-out", "%{http_code}"]).args(if body.is_empty() {
            &[][..]
        } else {
            &["--data-binary", "@-"]
        });
        let output = curl.run_with_input(&body).await?;
        let (answer, code) = output
            .rsplit_once('\n')
            .with_context(|| format!("{request}: {output}"))?;
        Ok((code.parse()?, serde_json::from_str(answer)?))
    }

    pub async fn expect(&self, code: u16, request: &str, body: impl ToString) -> Result<Value> {
        let (found, answer) = self.send(request, body).await?;
        ensure!(found == code, "{request}: {found} {answer}");
        Ok(answer)
    }
}
