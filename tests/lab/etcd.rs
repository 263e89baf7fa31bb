//! A real etcd for the control plane, with TLS, client certificates and a user that may touch only the fleet's keys.

use std::{fs, path::PathBuf, sync::Arc};

use anyhow::{Context, Result};
use serde_json::Value;
use tokio::process::Child;

use crate::{HUB, Lab, Run, until, write_certificates};

const PASSWORD: &str = "lab-password";

pub struct Etcd {
    /// Extra flags for an etcd member's next start.
    pub flags: Vec<String>,
    lab: Arc<Lab>,
    folder: PathBuf,
    logs: PathBuf,
    first_port: usize,
    members: Vec<Option<Child>>,
}

impl Etcd {
    pub async fn start(lab: &Arc<Lab>, size: usize) -> Result<Self> {
        let number = lab.take_number()?;
        let name = format!("{number}-etcd");
        let mut etcd = Self {
            flags: Vec::new(),
            lab: lab.clone(),
            folder: lab.state_folder(&name)?,
            logs: lab.log_folder(&name)?,
            first_port: 10_000 + 10 * usize::from(number),
            members: (0..size).map(|_| None).collect(),
        };
        write_certificates(&etcd.folder, &[&HUB.to_string()])?;
        fs::write(etcd.folder.join("password"), PASSWORD)?;
        fs::write(
            etcd.folder.join("seal.key"),
            "the secret that seals the key of the lab's fleet",
        )?;
        etcd.revive().await?;
        for command in [
            "role add fleet",
            "role grant-permission fleet readwrite /rayfleet/ --prefix",
            &format!("user add fleet:{PASSWORD}"),
            "user grant-role fleet fleet",
            &format!("user add root:{PASSWORD}"),
            "role add root",
            "user grant-role root root",
            "auth enable",
        ] {
            etcd.ctl(&command.split(' ').collect::<Vec<_>>()).await?;
        }
        Ok(etcd)
    }

    fn urls(&self) -> Vec<String> {
        (0..self.members.len())
            .map(|index| format!("https://{HUB}:{}", self.first_port + index))
            .collect()
    }

    /// Starts the members that are not running.
    pub async fn revive(&mut self) -> Result<()> {
        let peer = |index| format!("http://{HUB}:{}", self.first_port + 5 + index);
        let peers: Vec<_> = (0..self.members.len())
            .map(|index| format!("m{index}={}", peer(index)))
            .collect();
        let urls = self.urls();
        for (index, member) in self
            .members
            .iter_mut()
            .enumerate()
            .filter(|(_, member)| member.is_none())
        {
            let mut etcd = self.lab.server_command("etcd");
            etcd.current_dir(&self.folder).args([
                "--name",
                &format!("m{index}"),
                "--initial-cluster",
                &peers.join(","),
            ]);
            etcd.args([
                "--listen-peer-urls",
                &peer(index),
                "--initial-advertise-peer-urls",
                &peer(index),
            ]);
            etcd.args([
                "--listen-client-urls",
                &urls[index],
                "--advertise-client-urls",
                &urls[index],
                "--bcrypt-cost=4",
            ]);
            etcd.args([
                "--cert-file=tls.crt",
                "--key-file=tls.key",
                "--trusted-ca-file=ca.crt",
                "--client-cert-auth",
            ]);
            *member = Some(etcd.args(&self.flags).start(&self.logs.join(format!("m{index}.log")))?);
        }
        until("etcd has a quorum", 60, async || {
            self.ctl(&["get", "anything"]).await.map(drop)
        })
        .await
    }

    pub async fn kill(&mut self, index: usize) -> Result<()> {
        Ok(self.members[index].take().context("it is not running")?.kill().await?)
    }

    /// The index of etcd's own leader.
    pub async fn leader(&self) -> Result<usize> {
        let all: Vec<Value> = serde_json::from_str(&self.ctl(&["endpoint", "status", "--write-out=json"]).await?)?;
        all.iter()
            .position(|it| it["Status"]["leader"] == it["Status"]["header"]["member_id"])
            .context("none leads")
    }

    /// Runs etcdctl as etcd's root user.
    pub async fn ctl(&self, arguments: &[&str]) -> Result<String> {
        let mut etcdctl = self.lab.command("etcdctl");
        etcdctl
            .current_dir(&self.folder)
            .args(["--cacert=ca.crt", "--cert=tls.crt", "--key=tls.key"]);
        etcdctl.args([
            format!("--endpoints={}", self.urls().join(",")),
            format!("--user=root:{PASSWORD}"),
        ]);
        etcdctl.args(arguments).run().await
    }

    pub fn store_flags(&self) -> Vec<String> {
        let files = [
            ("etcd-ca", "ca.crt"),
            ("etcd-cert", "tls.crt"),
            ("etcd-key", "tls.key"),
            ("etcd-password-file", "password"),
            ("key-file", "seal.key"),
        ];
        let files = files.map(|(flag, file)| format!("--{flag}={}", self.folder.join(file).display()));
        [
            format!("--etcd={}", self.urls().join(",")),
            "--etcd-user=fleet".to_owned(),
        ]
        .into_iter()
        .chain(files)
        .collect()
    }
}
