//! The command line.

use std::{path::PathBuf, time::Duration};

use clap::{ArgGroup, Args, Parser, Subcommand, ValueEnum};
use tokio::time::Instant;

/// Runs Ray Serve applications across Kubernetes clusters.
#[derive(Parser)]
#[command(name = "rayfleet", version)]
pub struct Cli {
    /// The admin.yaml that the control plane wrote
    #[arg(long, global = true, value_name = "FILE", env = "RAYFLEET_CONFIG")]
    pub config: Option<PathBuf>,
    /// The namespace of services that do not name one
    #[arg(short, long, global = true, default_value = "default")]
    pub namespace: String,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Check manifests without a control plane
    Validate(Files),
    /// Create or update the services in manifests: all of them, or none
    Apply {
        #[command(flatten)]
        files: Files,
        /// Take over a RayService of the same name in a member that gets a copy. With the same spec, nothing restarts
        #[arg(long)]
        adopt: bool,
        #[command(flatten)]
        wait: Wait,
    },
    /// Show services or members
    Get(GetOptions),
    /// Delete a service, and its copy in every member
    #[command(subcommand)]
    Delete(Delete),
    /// Let an agent or a gateway join
    #[command(subcommand)]
    Token(Token),
    /// Write the config's certificates and key as PEM files, for grpcurl and other clients
    Credentials {
        #[arg(long, value_name = "DIR")]
        out: PathBuf,
    },
}

#[derive(Args)]
pub struct Files {
    /// A YAML or JSON file, or - for standard input; may be repeated
    #[arg(short = 'f', long = "filename", value_name = "FILE", required = true)]
    pub paths: Vec<PathBuf>,
}

#[derive(Args)]
pub struct Wait {
    /// Return only when it is done in every member
    #[arg(long)]
    pub wait: bool,
    /// How long --wait waits
    #[arg(long, default_value = "30m", value_parser = humantime::parse_duration)]
    timeout: Duration,
}

impl Wait {
    /// Nothing if it is too far away to count to.
    pub fn deadline(&self) -> Option<Instant> {
        Instant::now().checked_add(self.timeout)
    }
}

#[derive(Args)]
pub struct GetOptions {
    pub kind: Kind,
    pub name: Option<String>,
    /// List the services of every namespace
    #[arg(short = 'A', long, conflicts_with = "name")]
    pub all_namespaces: bool,
    #[arg(short, long, default_value = "table")]
    pub output: Format,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Kind {
    #[value(alias = "service", alias = "svc")]
    Services,
    #[value(alias = "member")]
    Members,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Format {
    Table,
    Json,
}

#[derive(Subcommand)]
pub enum Delete {
    /// Drain a service's copies, then delete them
    #[command(alias = "services", alias = "svc")]
    Service {
        name: String,
        #[command(flatten)]
        wait: Wait,
    },
}

#[derive(Subcommand)]
pub enum Token {
    /// Print a token for --join
    Create(TokenOptions),
}

#[derive(Args)]
#[command(group(ArgGroup::new("subject").required(true)))]
pub struct TokenOptions {
    /// For the agent of one cluster, which gets this name
    #[arg(long, value_name = "NAME", group = "subject")]
    pub member: Option<String>,
    /// For any number of replicas of a gateway
    #[arg(long, value_name = "NAME", group = "subject")]
    pub gateway: Option<String>,
    /// A label for the member; may be repeated
    #[arg(long, value_name = "K=V", conflicts_with = "gateway", value_parser = label)]
    pub label: Vec<(String, String)>,
    /// How long the token can be used
    #[arg(long, default_value = "24h", value_parser = humantime::parse_duration)]
    pub ttl: Duration,
}

fn label(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(key, value)| (key.to_owned(), value.to_owned())).ok_or("expected KEY=VALUE")
}
