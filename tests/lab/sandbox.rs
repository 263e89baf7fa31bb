//! Runs the current program again inside private user, network and pid namespaces. Nothing in there has a route
//! out or can change the host's settings, and when that program ends, the kernel ends all that it started.

use std::{
    env, fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    process::{ExitCode, Stdio},
    sync::Arc,
};

use anyhow::{Context, Result, ensure};
use rayfleet_startup::process::{exit_code, termination};
use tokio::{io::AsyncWriteExt, process::Command};

use crate::{Lab, Run, until};

const FOLDER_VARIABLE: &str = "RAYFLEET_LAB_FOLDER";
/// Waits for its ids to be mapped. A shell stays as process 1, to reap orphans.
const ENTRY: &str = r#"read -r _ && exec unshare --pid --fork --mount-proc --kill-child sh -c '"$@"; exit' sh "$@""#;
const INTERRUPTED: u8 = 130;

/// The lab's folder, if this process is the one inside.
pub fn inside() -> Option<PathBuf> {
    let folder = env::var_os(FOLDER_VARIABLE)?;
    // The outer process holds the other end, so the lab ends with it even if it is killed.
    std::thread::spawn(|| {
        let _ = std::io::copy(&mut std::io::stdin(), &mut std::io::sink());
        std::process::exit(INTERRUPTED.into());
    });
    Some(folder.into())
}

/// Creates a lab's folder in the system's temporary folder, since the path of a socket must be short.
pub fn new_folder() -> Result<PathBuf> {
    Ok(tempfile::Builder::new().prefix("rayfleet-lab-").tempdir()?.keep())
}

/// Runs `work` in a new lab, as a tool's whole `main`.
pub async fn run_in_lab(work: impl AsyncFnOnce(Arc<Lab>) -> Result<()>) -> ExitCode {
    let run = async {
        match inside() {
            Some(folder) => work(Lab::open(folder).await?).await.map(|()| ExitCode::SUCCESS),
            None => run_again_inside(&new_folder()?, &[]).await,
        }
    };
    run.await.unwrap_or_else(|error| exit_code(Err(error)))
}

/// Runs this program again in the namespaces. Afterwards the folder is removed, but for the logs of a failed run.
pub async fn run_again_inside(folder: &Path, variables: &[(&str, String)]) -> Result<ExitCode> {
    let interrupted = termination()?;
    let mut child = Command::new("unshare")
        .args(["--user", "--net", "sh", "-c", ENTRY, "sh"])
        .arg(env::current_exe()?)
        .args(env::args_os().skip(1))
        .env(FOLDER_VARIABLE, folder)
        .envs(variables.iter().cloned())
        .stdin(Stdio::piped())
        .process_group(0)
        .spawn()
        .context("starting unshare")?;
    let mut pipe = child.stdin.take().context("no pipe to the lab")?;
    map_ids(child.id().context("unshare ended at once")?).await?;
    pipe.write_all(b"\n").await?;

    let code = tokio::select! {
        status = child.wait() => u8::from(!status?.success()),
        () = interrupted => {
            eprintln!("\nStopping the lab");
            drop(pipe);
            child.wait().await?;
            INTERRUPTED
        }
    };
    if code == 1 {
        remove(&folder.join("state")).await?;
        eprintln!("The lab's logs are in {}", folder.join("logs").display());
    } else {
        remove(folder).await?;
    }
    Ok(code.into())
}

/// Root can map a range of ids, which lets pods run as other users. Anyone else has only their own.
async fn map_ids(pid: u32) -> Result<()> {
    let process = PathBuf::from(format!("/proc/{pid}"));
    until("the lab's user namespace exists", 10, async || {
        ensure!(
            fs::read_link(process.join("ns/user"))? != fs::read_link("/proc/self/ns/user")?,
            "it is still ours"
        );
        Ok(())
    })
    .await?;
    let own = fs::metadata("/proc/self")?;
    let is_real_root = own.uid() == 0 && !has_one_user()?;
    if !is_real_root {
        fs::write(process.join("setgroups"), "deny")?;
    }
    for (file, id) in [("uid_map", own.uid()), ("gid_map", own.gid())] {
        let map = if is_real_root {
            "0 0 65536".to_owned()
        } else {
            format!("0 {id} 1")
        };
        fs::write(process.join(file), map).with_context(|| format!("writing the lab's {file}"))?;
    }
    Ok(())
}

pub(crate) fn has_one_user() -> Result<bool> {
    Ok(fs::read_to_string("/proc/self/uid_map")?
        .split_whitespace()
        .skip(2)
        .eq(["1"]))
}

async fn remove(folder: &Path) -> Result<()> {
    if folder.exists() {
        // overlayfs leaves folders that not even their owner may enter.
        Command::new("chmod").args(["-R", "u+rwX"]).arg(folder).run().await?;
        fs::remove_dir_all(folder).with_context(|| format!("removing {}", folder.display()))?;
    }
    Ok(())
}
