//! Installing the charts, and what they need of a cluster.

use std::{
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::Path,
};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::{Member, Run, sandbox};

impl Member {
    /// Installs or upgrades a chart in the namespace `rayfleet`, and returns its notes. Values that are left out stay.
    pub async fn helm(&self, chart: &str, mut values: Value) -> Result<String> {
        if sandbox::has_one_user()? {
            values["podSecurityContext"]["fsGroup"] = json!(0);
        }
        let mut helm = self.command("helm");
        helm.args([
            "upgrade",
            "--install",
            "--reset-then-reuse-values",
            "--force-conflicts",
            "--namespace=rayfleet",
            "--create-namespace",
            "--values=-",
        ]);
        helm.arg(chart.trim_start_matches("member-"))
            .arg(self.charts.join(chart));
        helm.run_with_input(&values.to_string()).await
    }

    /// Waits for the rollout of a workload, such as `statefulset/rayfleet-gateway`.
    pub async fn until_rolled_out(&self, workload: &str) -> Result<()> {
        self.command("kubectl")
            .args(["rollout", "status", "--namespace=rayfleet", "--timeout=180s", workload])
            .run()
            .await
            .map(drop)
    }

    pub async fn import_image(&self, archive: &Path) -> Result<()> {
        let socket = format!(
            "--address=/proc/{}/root/run/containerd/containerd.sock",
            self.node_id().context("it is not running")?
        );
        self.command("ctr")
            .args([&socket, "--namespace=k8s.io", "images", "import"])
            .arg(archive)
            .run()
            .await
            .map(drop)
    }

    /// Adds a PersistentVolume for one claim, since there is no provisioner.
    pub async fn add_volume(&self, name: &str) -> Result<()> {
        let path = self.kubeconfig().with_file_name(format!("volume-{name}"));
        fs::create_dir_all(&path)?;
        fs::set_permissions(&path, Permissions::from_mode(0o777))?;
        let spec =
            json!({"accessModes": ["ReadWriteOnce"], "capacity": {"storage": "5Gi"}, "hostPath": {"path": path}});
        self.apply(&json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": name}, "spec": spec}))
            .await
    }
}
