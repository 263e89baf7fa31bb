//! The files that a member's programs read. `assets/node.sh` has their flags.

use std::{fs, net::Ipv4Addr, path::Path};

use anyhow::Result;
use rayfleet_startup::tls::fingerprint;
use serde_json::json;

use crate::{Lab, image::RAY_IMAGE, write_certificates};

pub const API_PORT: u16 = 6443;

pub fn write_api_files(folder: &Path, address: Ipv4Addr) -> Result<()> {
    write_certificates(
        folder,
        &[
            &address.to_string(),
            "127.0.0.1",
            "10.96.0.1",
            "kubernetes.default",
            "kubernetes.default.svc",
        ],
    )?;
    let token = fingerprint(&rand::random::<[u8; 32]>());
    fs::write(
        folder.join("tokens.csv"),
        format!("{token},admin,admin,system:masters\n"),
    )?;
    let cluster =
        json!({"server": format!("https://{address}:{API_PORT}"), "certificate-authority": folder.join("ca.crt")});
    let kubeconfig = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "lab",
        "clusters": [{"name": "lab", "cluster": cluster}],
        "users": [{"name": "admin", "user": {"token": token}}],
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "admin"}}],
    });
    rayfleet_startup::files::write_private(&folder.join("kubeconfig"), kubeconfig.to_string().as_bytes())
}

pub fn write_node_files(lab: &Lab, folder: &Path, address: Ipv4Addr, pod_range: &str) -> Result<()> {
    let ipam = json!({"type": "host-local", "dataDir": "/run/cni-ipam", "ranges": [[{"subnet": pod_range}]]});
    let bridge =
        json!({"type": "bridge", "bridge": "cni0", "isDefaultGateway": true, "hairpinMode": true, "ipam": ipam});
    fs::create_dir(folder.join("cni"))?;
    fs::write(
        folder.join("cni/pods.conflist"),
        json!({"cniVersion": "1.0.0", "name": "pods", "plugins": [bridge]}).to_string(),
    )?;

    let (state, tools, runtime) = (folder.display(), lab.tools.display(), lab.runtime());
    let containerd = format!(
        r#"version = 2
root = "{state}/containerd"
[plugins."io.containerd.internal.v1.opt"]
  path = "{state}/containerd/opt"
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "{RAY_IMAGE}"
  disable_cgroup = true
  disable_apparmor = true
  restrict_oom_score_adj = true
  disable_hugetlb_controller = true
  cni = {{ bin_dir = "{tools}/lib/cni", conf_dir = "{state}/cni" }}
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
  runtime_type = "io.containerd.runc.v2"
  options = {{ BinaryName = {runtime:?} }}
"#
    );
    fs::write(folder.join("containerd.toml"), containerd)?;

    let kubelet = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "featureGates": {"KubeletInUserNamespace": true},
        "cgroupsPerQOS": false,
        "enforceNodeAllocatable": [],
        "failSwapOn": false,
        "localStorageCapacityIsolation": false,
        "imageGCHighThresholdPercent": 100,
        "evictionHard": {"memory.available": "100Mi"},
        "clusterDNS": [address],
        "clusterDomain": "cluster.local",
        "resolvConf": "",
        "authentication": {"anonymous": {"enabled": true}, "webhook": {"enabled": false}},
        "authorization": {"mode": "AlwaysAllow"},
    });
    fs::write(folder.join("kubelet.json"), kubelet.to_string())?;
    let corefile = format!(".:53 {{\n  kubernetes cluster.local {{\n    kubeconfig {state}/kubeconfig lab\n  }}\n}}\n");
    Ok(fs::write(folder.join("Corefile"), corefile)?)
}
