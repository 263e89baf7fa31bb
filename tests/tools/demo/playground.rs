//! The way in from the host, for the status page and for `--keep`.
//!
//! The lab has no route to the host, but a Unix socket crosses that edge: each connection to it starts
//! with one line, which asks for a relay or gives an order.

use std::{
    collections::BTreeMap,
    env, fs,
    net::{Ipv4Addr, SocketAddr},
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    sync::OnceLock,
};

use anyhow::{Context, Result, bail, ensure};
use futures::{StreamExt, stream::FuturesUnordered};
use rayfleet_lab::{
    Fleet, Lab,
    example::{HOST, NAME},
    peers::tools_folder,
};
use rayfleet_startup::{config, files};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, copy_bidirectional},
    net::{TcpListener, TcpStream, UnixListener, UnixStream},
    sync::Mutex,
};

use crate::story::MEMBERS;

const DOORS_VARIABLE: &str = "RAYFLEET_DEMO_DOORS";
const SOCKET: &str = "demo.sock";
const DONE: &str = "done";

/// Addresses on the host's loopback, by what they lead to.
type Doors = BTreeMap<String, SocketAddr>;

/// Leads to the socket of the latest demo.
fn socket_link() -> Result<PathBuf> {
    Ok(tools_folder()?.join(SOCKET))
}

/// Outside the lab: listens on the host's loopback. Returns the variable that tells the inside where.
pub async fn open_doors(folder: &Path, keep: bool) -> Result<(&'static str, String)> {
    let socket = folder.join(SOCKET);
    if keep {
        let _ = fs::remove_file(socket_link()?);
        symlink(&socket, socket_link()?)?;
    }
    let mut doors = Doors::new();
    for (name, usual_port) in
        [("gateway", 8080), ("control-plane", 7443)].into_iter().chain(MEMBERS.map(|name| (name, 0)))
    {
        let ports = [usual_port, 0].map(|port| SocketAddr::from((Ipv4Addr::LOCALHOST, port)));
        let listener = TcpListener::bind(&ports[..]).await?;
        doors.insert(name.to_owned(), listener.local_addr()?);
        let socket = socket.clone();
        tokio::spawn(async move {
            while let Ok((mut client, _)) = listener.accept().await {
                let socket = socket.clone();
                tokio::spawn(async move {
                    let mut lab = UnixStream::connect(socket).await?;
                    lab.write_all(format!("connect {name}\n").as_bytes()).await?;
                    copy_bidirectional(&mut client, &mut lab).await
                });
            }
        });
    }
    Ok((DOORS_VARIABLE, serde_json::to_string(&doors)?))
}

/// From another terminal.
pub async fn order(verb: &str, member: &str) -> Result<()> {
    let connect = async { anyhow::Ok(UnixStream::connect(fs::read_link(socket_link()?)?).await?) };
    let mut lab = connect.await.context("no demo is waiting: start one with ./dev demo --keep")?;
    lab.write_all(format!("{verb} {member}\n").as_bytes()).await?;
    let mut answer = String::new();
    lab.read_to_string(&mut answer).await?;
    ensure!(answer == DONE, "{answer}");
    println!("{verb} {member}: {DONE}");
    Ok(())
}

/// Inside the lab.
#[derive(Default)]
pub struct Relays {
    targets: OnceLock<Doors>,
    /// Once the story has been told.
    fleet: OnceLock<Mutex<Fleet>>,
}

fn doors() -> Result<Doors> {
    Ok(serde_json::from_str(&env::var(DOORS_VARIABLE)?)?)
}

impl Relays {
    /// Returns the status page's address, with a viewer's token.
    pub async fn lead_to(&self, fleet: &Fleet) -> Result<String> {
        let members = fleet.members.values().map(|member| (member.name.clone(), member.api_address()));
        let own =
            [("gateway".to_owned(), fleet.gateway.address), ("control-plane".to_owned(), fleet.control_plane.address)];
        self.targets.get_or_init(|| members.chain(own).collect());
        Ok(format!("https://{}/#token={}", doors()?["control-plane"], fleet.api_token("demo", "viewer", "*").await?))
    }

    pub async fn hand_over(&self, fleet: Fleet) -> Result<()> {
        explain(&fleet, &doors()?)?;
        self.fleet.get_or_init(|| Mutex::new(fleet));
        std::future::pending().await
    }

    pub async fn serve(&self, lab: &Lab) -> Result<()> {
        let (listener, mut visits) = (UnixListener::bind(lab.folder.join(SOCKET))?, FuturesUnordered::new());
        loop {
            tokio::select! {
            accepted = listener.accept() => visits.push(visit(BufReader::new(accepted?.0), self)),
            Some(_) = visits.next() => {}
            }
        }
    }
}

async fn visit(mut visitor: BufReader<UnixStream>, Relays { targets, fleet }: &Relays) -> Result<()> {
    let fleet = || fleet.get().context("the demo is still running by itself");
    let mut line = String::new();
    visitor.read_line(&mut line).await?;
    let outcome = match line.trim().split_once(' ') {
        Some(("connect", name)) => {
            let mut target =
                TcpStream::connect(targets.get().and_then(|all| all.get(name)).context("no such door")?).await?;
            return Ok(copy_bidirectional(&mut visitor, &mut target).await.map(drop)?);
        }
        Some(("kill", name)) => async { fleet()?.lock().await.member(name)?.kill().await }.await,
        Some(("revive", name)) => async { fleet()?.lock().await.member(name)?.bring_back().await }.await,
        _ => bail!("unknown order"),
    };
    let answer = outcome.map_or_else(|error| format!("{error:#}"), |()| DONE.to_owned());
    Ok(visitor.write_all(answer.as_bytes()).await?)
}

/// Writes configs that lead through the doors, and says how to use them.
fn explain(fleet: &Fleet, doors: &Doors) -> Result<()> {
    let folder = &fleet.lab.folder;
    let mut credentials = config::read(&fleet.admin_config())?;
    credentials.addresses = vec![doors["control-plane"].to_string()];
    config::write(&folder.join("admin.yaml"), credentials)?;
    for (name, member) in &fleet.members {
        let kubeconfig = fs::read_to_string(member.kubeconfig())?
            .replace(&member.api_address().to_string(), &doors[name].to_string());
        files::write_private(&folder.join(format!("{name}.kubeconfig")), kubeconfig.as_bytes())?;
    }
    let (folder, program) = (folder.display(), env::current_exe()?);
    let (programs, tools) = (program.parent().unwrap_or(&program).display(), env::var("RAYFLEET_TOOLS")?);
    println!(
        r#"
The fleet stays up until Ctrl-C: the gateway is on {gateway}, and the control plane on {control_plane}.
In another terminal:

  export PATH="{programs}:$PATH:{tools}/env/bin" RAYFLEET_CONFIG={folder}/admin.yaml
  curl -i {gateway} -H 'Host: {HOST}' -d '{{"text": "still here"}}'
  rayfleet get services {NAME}
  kubectl --kubeconfig {folder}/west.kubeconfig get rayservices,rayclusters,pods
  ./dev demo revive east
  ./dev demo kill west"#,
        gateway = doors["gateway"],
        control_plane = doors["control-plane"],
    );
    Ok(())
}
