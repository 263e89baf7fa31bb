//! The one image that nearly every pod runs. It is only a skeleton, into which the runtime mounts the host's `/usr`, the
//! lab's Python and Ray, and rayfleet's programs. So nothing large is copied for each cluster.

use std::{
    fs::{self, Permissions},
    os::unix::fs::{PermissionsExt, symlink},
    path::PathBuf,
};

use anyhow::Result;
use rayfleet_startup::{VERSION, tls::fingerprint};
use serde_json::{Value, json};

use crate::{Lab, Run, repository, sandbox};

/// It goes by the real image's name, so that the examples run unchanged.
pub const RAY_IMAGE: &str = "rayproject/ray:2.61.0";
pub(crate) const PROGRAMS_MOUNT: &str = "/opt/rayfleet";
/// Every pod of every cluster shares the machine's few cores, so Ray is told to spare them.
const RAY_SETTINGS: [&str; 8] = [
    "RAY_USAGE_STATS_ENABLED=0",
    // Ray would run proxies and replicas at a lower priority than any Ray that is starting up beside them.
    "RAY_worker_niceness=0",
    "RAY_task_events_report_interval_ms=0",
    "RAY_REPORTER_UPDATE_INTERVAL_MS=15000",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S=0.3",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS=1000",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP=0",
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD=0",
];

impl Lab {
    pub(crate) fn image_archive(&self) -> PathBuf {
        self.folder.join("state/image/image.tar")
    }

    /// From the Dockerfile's last stage, and the programs under test. Returns its archive, and the chart values for it.
    pub async fn build_release_image(&self) -> Result<(PathBuf, Value)> {
        let folder = self.state_folder("release-image")?;
        let (archive, name) = (folder.join("image.tar"), "localhost/rayfleet");
        if !archive.exists() {
            self.command("bash")
                .arg(repository().join("scripts/image-root.sh"))
                .arg(&self.programs)
                .arg(folder.join("root"))
                .run()
                .await?;
            fs::copy(repository().join("Dockerfile"), folder.join("Dockerfile"))?;
            let context = format!("--build-context=root={}", folder.join("root").display());
            let (tag, target) =
                (format!("--tag={name}:{VERSION}"), format!("docker-archive:image.tar:{name}:{VERSION}"));
            for arguments in [
                &["build", "--isolation=chroot", &context, &tag, "."][..],
                &["push", &format!("{name}:{VERSION}"), &target],
            ] {
                let mut buildah = self.command("buildah");
                buildah.current_dir(&folder).arg("--storage-driver=vfs");
                buildah.args(["root", "runroot"].map(|flag| format!("--{flag}={}/buildah-{flag}", folder.display())));
                buildah.args(arguments).run().await?;
            }
        }
        Ok((archive, json!({"repository": name, "pullPolicy": "Never"})))
    }

    pub(crate) fn runtime(&self) -> PathBuf {
        self.folder.join("state/image/runtime")
    }
}

pub async fn build(lab: &Lab) -> Result<()> {
    let folder = lab.state_folder("image")?;
    let root = folder.join("root");
    for (name, mode) in [("", 0o755), ("etc", 0o755), ("root", 0o755), ("usr", 0o755), ("tmp", 0o1777)] {
        fs::create_dir_all(root.join(name))?;
        fs::set_permissions(root.join(name), Permissions::from_mode(mode))?;
    }
    for name in ["bin", "sbin", "lib", "lib64"] {
        symlink(format!("usr/{name}"), root.join(name))?;
    }
    fs::write(root.join("etc/passwd"), "root:x:0:0::/root:/bin/bash\n")?;
    lab.command("tar").current_dir(&root).args(["-cf", "../layer.tar", "."]).run().await?;

    let tools = lab.tools.display().to_string();
    let layer = format!("sha256:{}", fingerprint(&fs::read(folder.join("layer.tar"))?));
    let mut environment = RAY_SETTINGS.map(str::to_owned).to_vec();
    environment.push("LAB_SKELETON=1".to_owned());
    environment.push(format!("PATH={tools}/bin:{PROGRAMS_MOUNT}:/usr/bin:/usr/sbin"));
    let config = json!({
        "architecture": "amd64",
        "os": "linux",
        "config": {"Env": environment, "Cmd": ["sleep", "infinity"]},
        "rootfs": {"type": "layers", "diff_ids": [layer]},
    });
    let manifest = json!([{"Config": "config.json", "RepoTags": [RAY_IMAGE, format!("rayfleet:{VERSION}")], "Layers": ["layer.tar"]}]);
    fs::write(folder.join("config.json"), config.to_string())?;
    fs::write(folder.join("manifest.json"), manifest.to_string())?;
    let contents = ["manifest.json", "config.json", "layer.tar"];
    lab.command("tar").current_dir(&folder).arg("-cf").arg(lab.image_archive()).args(contents).run().await?;

    let mounts =
        json!({"/usr": "/usr", "/etc/alternatives": "/etc/alternatives", &tools: tools, PROGRAMS_MOUNT: lab.programs});
    fs::write(
        folder.join("runtime.json"),
        json!({"mounts": mounts, "has_one_user": sandbox::has_one_user()?}).to_string(),
    )?;
    fs::copy(repository().join("tests/assets/runtime.py"), folder.join("runtime.py"))?;
    symlink(lab.tools.join("bin/python"), folder.join("python"))?;
    fs::write(lab.runtime(), "#!/bin/sh\nexec \"${0%/*}/python\" -IS \"$0.py\" \"$0.json\" \"$@\"\n")?;
    Ok(fs::set_permissions(lab.runtime(), Permissions::from_mode(0o755))?)
}
