//! A fleet's control plane as a whole: its replicas, its store, and its backups.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use rayfleet_proto::ListMembersRequest;

use crate::{Etcd, Fleet, Run, Server, until};

impl Fleet {
    pub fn control_planes(&mut self) -> impl Iterator<Item = &mut Server> {
        [&mut self.control_plane].into_iter().chain(&mut self.replicas)
    }

    /// Starts an etcd, which the control plane uses from its next start on, with one replica for each etcd member.
    pub async fn use_etcd(&mut self, size: usize) -> Result<()> {
        let etcd = Etcd::start(&self.lab, size).await?;
        while self.replicas.len() + 1 < size {
            let number = u16::from(self.lab.take_number()?);
            self.replicas.push(Server::new(
                &self.lab,
                &format!("{number}-replica"),
                "control-plane",
                7000 + number,
            )?);
        }
        let addresses: Vec<_> = self
            .control_planes()
            .map(|replica| format!("--advertise={}", replica.address))
            .collect();
        for replica in self.control_planes() {
            (replica.flags, replica.store_flags) = (addresses.clone(), etcd.store_flags());
        }
        self.etcd = Some(etcd);
        Ok(())
    }

    pub fn etcd(&mut self) -> Result<&mut Etcd> {
        self.etcd.as_mut().context("the fleet is on the embedded store")
    }

    /// Starts the replicas that are not running, and returns once one leads.
    pub async fn start_control_planes(&mut self) -> Result<()> {
        for replica in self.control_planes() {
            replica.start().await?;
        }
        self.leader().await.map(drop)
    }

    /// Waits for a leader, and returns it. The question goes over a new connection, which later calls then use.
    pub async fn leader(&mut self) -> Result<&mut Server> {
        let address = until("a control plane leads", 90, async || {
            self.channel.take();
            Ok(self
                .api()
                .await?
                .list_members(ListMembersRequest {})
                .await?
                .into_inner()
                .leader)
        })
        .await?;
        self.control_planes()
            .find(|replica| replica.address.to_string() == address)
            .context("an unknown replica leads")
    }

    /// A path beside the control plane's data folder.
    pub fn path(&self, name: &str) -> PathBuf {
        self.control_plane.data_dir.with_file_name(name)
    }

    pub async fn backup(&self, name: &str) -> Result<PathBuf> {
        self.cli()
            .arg("backup")
            .arg(self.path(name))
            .run()
            .await
            .map(|_| self.path(name))
    }

    /// Restores into a new data folder, and returns what the command prints. The control plane must be stopped.
    pub async fn restore(&mut self, backup: &Path) -> Result<String> {
        let seal_key = self.control_plane.data_dir.join("seal.key");
        self.control_plane.data_dir = self.path(&format!("restored-{:08x}", rand::random::<u32>()));
        // As the manual says, the generated key is kept.
        if seal_key.exists() {
            fs::create_dir(&self.control_plane.data_dir)?;
            fs::copy(seal_key, self.control_plane.data_dir.join("seal.key"))?;
        }
        self.control_plane
            .command(&["restore"])
            .arg("--from")
            .arg(backup)
            .run()
            .await
    }
}
