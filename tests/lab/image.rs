//! The images that nearly every pod runs, one for each version of Ray. They are only a skeleton, into which the runtime
//! mounts the host's `/usr`, the lab's Python and Ray, and rayfleet's programs. So nothing large is copied for a cluster.

use std::{
    fs::{self, Permissions},
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
};

use anyhow::{Result, ensure};
use rayfleet_startup::{VERSION, tls::fingerprint};
use serde_json::{Value, json};

use crate::{Lab, Run, example::text, releases, repository, sandbox};

/// The main image has the real image's name, so that the examples run unchanged.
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

/// The versions of Ray that the lab can run beside its main one, from `scripts/ray-versions.txt`.
pub fn other_ray_versions() -> impl Iterator<Item = &'static str> {
    let lines = include_str!("../../scripts/ray-versions.txt").lines();
    lines
        .filter(|line| !line.starts_with('#'))
        .filter_map(|line| line.split_whitespace().next())
}

pub(crate) fn ray_image(version: &str) -> String {
    format!("rayproject/ray:{version}")
}

impl Lab {
    /// Fails if one of the [`other_ray_versions`] is not installed, since its pods would wait for their image for ever.
    pub fn require_ray(&self, version: &str) -> Result<()> {
        ensure!(
            self.has_ray(version),
            "Ray {version} is not installed: run this through ./dev e2e"
        );
        Ok(())
    }

    pub(crate) fn has_model(&self) -> bool {
        self.tools.with_file_name("models").join(".installed").exists()
    }

    fn has_ray(&self, version: &str) -> bool {
        self.ray_environment(version).join(".installed").exists()
    }

    fn ray_environment(&self, version: &str) -> PathBuf {
        self.tools.with_file_name("ray").join(version)
    }

    pub(crate) fn image_archive(&self) -> PathBuf {
        self.folder.join("state/image/image.tar")
    }

    /// Builds the Dockerfile's last stage with the programs under test. Returns the archive, and chart values for it.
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
            let (tag, target) = (
                format!("--tag={name}:{VERSION}"),
                format!("docker-archive:image.tar:{name}:{VERSION}"),
            );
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

/// Builds the archive that every cluster imports, and the container runtime that mounts the host's folders.
pub async fn build(lab: &Lab) -> Result<()> {
    let folder = lab.state_folder("image")?;
    let layer = write_layer(lab, &folder).await?;

    let tools = lab.tools.display().to_string();
    let engine = lab.tools.with_file_name("engine").display().to_string();
    let path = format!("{tools}/bin:{PROGRAMS_MOUNT}:/usr/bin:/usr/sbin:{engine}/bin");
    let mut mounts =
        json!({"/usr": "/usr", "/etc/alternatives": "/etc/alternatives", &tools: tools, PROGRAMS_MOUNT: lab.programs});
    if lab.has_model() {
        mounts[&engine] = json!(engine);
        mounts["/models"] = json!(lab.tools.with_file_name("models"));
    }
    let mut tags = vec![RAY_IMAGE.to_owned(), format!("rayfleet:{VERSION}")];
    // The charts of a past release ask for its own version.
    tags.extend(releases::all()?.iter().map(|it| format!("rayfleet:{}", it.version)));
    let mut images = vec![write_config(&folder, "main", &tags, &layer, &path)?];
    for version in other_ray_versions().filter(|version| lab.has_ray(version)) {
        let environment = lab.ray_environment(version).display().to_string();
        let path = format!("{environment}/bin:{path}");
        images.push(write_config(&folder, version, &[ray_image(version)], &layer, &path)?);
        mounts[&environment] = json!(environment);
    }

    fs::write(folder.join("manifest.json"), json!(images).to_string())?;
    let configs = images.iter().map(|image| text(&image["Config"]));
    let mut tar = lab.command("tar");
    tar.current_dir(&folder).arg("-cf").arg(lab.image_archive());
    tar.args(["manifest.json", "layer.tar"]).args(configs).run().await?;
    write_runtime(lab, &folder, &mounts)
}

/// Writes the skeleton as `layer.tar`, and returns its digest.
async fn write_layer(lab: &Lab, folder: &Path) -> Result<String> {
    let root = folder.join("root");
    for (name, mode) in [
        ("", 0o755),
        ("etc", 0o755),
        ("root", 0o755),
        ("usr", 0o755),
        ("tmp", 0o1777),
    ] {
        fs::create_dir_all(root.join(name))?;
        fs::set_permissions(root.join(name), Permissions::from_mode(mode))?;
    }
    for name in ["bin", "sbin", "lib", "lib64"] {
        symlink(format!("usr/{name}"), root.join(name))?;
    }
    fs::write(root.join("etc/passwd"), "root:x:0:0::/root:/bin/bash\n")?;
    lab.command("tar")
        .current_dir(&root)
        .args(["-cf", "../layer.tar", "."])
        .run()
        .await?;
    Ok(format!("sha256:{}", fingerprint(&fs::read(folder.join("layer.tar"))?)))
}

/// Writes one image's config, and returns its entry in the archive's manifest. The images differ only in `path`.
fn write_config(folder: &Path, name: &str, tags: &[String], layer: &str, path: &str) -> Result<Value> {
    let mut environment = RAY_SETTINGS.map(str::to_owned).to_vec();
    environment.push("LAB_SKELETON=1".to_owned());
    // As in Ray's own images.
    environment.push("TZ=America/Los_Angeles".to_owned());
    environment.push(format!("PATH={path}"));
    let config = json!({
        "architecture": "amd64",
        "os": "linux",
        "config": {"Env": environment, "Cmd": ["sleep", "infinity"]},
        "rootfs": {"type": "layers", "diff_ids": [layer]},
    });
    let file = format!("config-{name}.json");
    fs::write(folder.join(&file), config.to_string())?;
    Ok(json!({"Config": file, "RepoTags": tags, "Layers": ["layer.tar"]}))
}

fn write_runtime(lab: &Lab, folder: &Path, mounts: &Value) -> Result<()> {
    let settings = json!({"mounts": mounts, "has_one_user": sandbox::has_one_user()?});
    fs::write(folder.join("runtime.json"), settings.to_string())?;
    fs::copy(repository().join("tests/assets/runtime.py"), folder.join("runtime.py"))?;
    symlink(lab.tools.join("bin/python"), folder.join("python"))?;
    fs::write(
        lab.runtime(),
        "#!/bin/sh\nexec \"${0%/*}/python\" -IS \"$0.py\" \"$0.json\" \"$@\"\n",
    )?;
    Ok(fs::set_permissions(lab.runtime(), Permissions::from_mode(0o755))?)
}
