//! The network that members plug into, and the tools and folders that they share.

use std::{
    env,
    ffi::OsString,
    fs,
    net::Ipv4Addr,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicU8, Ordering},
    },
};

use anyhow::{Context, Result, ensure};
use tokio::process::Command;

use crate::{Run, image, tools};

/// The address of the tests themselves, and of control planes and gateways.
pub const HUB: Ipv4Addr = Ipv4Addr::new(10, 200, 0, 1);
pub(crate) const BRIDGE: &str = "lab";
/// A bridge would otherwise borrow a port's address, and the hub would still hear that node after it was cut off.
const HUB_HARDWARE_ADDRESS: &str = "02:00:00:00:00:01";

const PROGRAMS: [&str; 4] = [
    "rayfleet",
    "rayfleet-agent",
    "rayfleet-control-plane",
    "rayfleet-gateway",
];

pub fn repository() -> &'static Path {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/.."))
}

/// The folder of the programs to run: `$RAYFLEET_PROGRAMS`, or else the build that this program is part of.
pub fn programs_under_test() -> Result<PathBuf> {
    if let Some(folder) = env::var_os("RAYFLEET_PROGRAMS") {
        // Absolute, since the programs start in other folders.
        return fs::canonicalize(&folder).with_context(|| format!("RAYFLEET_PROGRAMS={}", folder.display()));
    }
    let program = env::current_exe()?;
    let built = program.ancestors().find(|folder| folder.join(PROGRAMS[0]).is_file());
    built
        .map(Path::to_owned)
        .context("rayfleet is not built: run this through ./dev")
}

pub struct Lab {
    pub folder: PathBuf,
    /// Kubernetes, Python, Ray and the rest, as `./dev install` leaves them.
    pub(crate) tools: PathBuf,
    /// A copy of rayfleet's programs, so that a build does not change them under a running test.
    pub(crate) programs: PathBuf,
    path: OsString,
    next_number: AtomicU8,
}

impl Lab {
    /// Opens the lab. Call it only inside the [`crate::sandbox`], with the folder that it gives.
    pub async fn open(folder: PathBuf) -> Result<Arc<Self>> {
        let cache = tools::tools_folder()?;
        let built = programs_under_test()?;
        let programs = create(folder.join("state/programs"))?;
        for name in PROGRAMS {
            fs::copy(built.join(name), programs.join(name)).with_context(|| format!("copying {name}"))?;
        }
        let own = [
            programs.clone(),
            cache.join("env/bin"),
            cache.join("containerd/usr/bin"),
        ];
        let path = env::join_paths(
            own.into_iter()
                .chain(env::split_paths(&env::var_os("PATH").unwrap_or_default())),
        )?;
        let lab = Self {
            folder,
            tools: cache.join("env"),
            programs,
            path,
            next_number: AtomicU8::new(2),
        };

        rlimit::increase_nofile_limit(u64::MAX)?;
        lab.ip(&format!(
            "link set lo up\nlink add {BRIDGE} address {HUB_HARDWARE_ADDRESS} up type bridge\naddress add {HUB}/24 dev {BRIDGE}"
        ))
        .await?;
        // In the lab's own network. An answer to a pod of another cluster comes by way of the hub.
        fs::write("/proc/sys/net/ipv4/ip_forward", "1").context("turning on forwarding")?;
        image::build(&lab).await?;
        Ok(Arc::new(lab))
    }

    /// A program of rayfleet's or one of the lab's tools, away from the checkout and the user's own settings.
    pub fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command
            .current_dir(self.folder.join("state"))
            .env_clear()
            .env("PATH", &self.path)
            .env("HOME", self.folder.join("state"));
        command.envs(env::var_os("RAYFLEET_LOG").map(|filter| ("RAYFLEET_LOG", filter)));
        command
    }

    /// A program that `./dev install` has put at this path in its folder.
    pub fn tool(&self, path: &str) -> Command {
        self.command(&self.tools.with_file_name(path).display().to_string())
    }

    /// A [`Self::command`] in a session of its own, to which the kernel gives a share of the CPU as large as each pod's.
    pub fn server_command(&self, program: &str) -> Command {
        let mut command = self.command("setsid");
        command.arg(program);
        command
    }

    /// Makes these the only names that the hub resolves. The lab has mounts of its own, so the machine's file stays as it is.
    pub async fn set_host_names(&self, names: &[(&str, Ipv4Addr)]) -> Result<()> {
        let path = self.folder.join("state/hosts");
        let is_mounted = path.exists();
        let lines: String = names
            .iter()
            .map(|(name, address)| format!("{address} {name}\n"))
            .collect();
        fs::write(&path, format!("127.0.0.1 localhost\n{lines}"))?;
        if !is_mounted {
            self.command("mount")
                .arg("--bind")
                .arg(path)
                .arg("/etc/hosts")
                .run()
                .await?;
        }
        Ok(())
    }

    /// Runs `ip` commands, one on each line.
    pub(crate) async fn ip(&self, commands: &str) -> Result<()> {
        self.command("ip")
            .args(["-batch", "-"])
            .run_with_input(commands)
            .await
            .map(drop)
    }

    /// A number for addresses, ports and folders that nothing else in this lab has had.
    pub(crate) fn take_number(&self) -> Result<u8> {
        let number = self.next_number.fetch_add(1, Ordering::Relaxed);
        ensure!((2..250).contains(&number), "the lab has run out of addresses");
        Ok(number)
    }

    pub fn state_folder(&self, name: &str) -> Result<PathBuf> {
        create(self.folder.join("state").join(name))
    }

    pub fn log_folder(&self, name: &str) -> Result<PathBuf> {
        create(self.folder.join("logs").join(name))
    }
}

fn create(folder: PathBuf) -> Result<PathBuf> {
    fs::create_dir_all(&folder)?;
    Ok(folder)
}
