//! The command line.

use std::{path::PathBuf, time::Duration};

use clap::{ArgGroup, Args, Parser, Subcommand, ValueEnum};
use tokio::time::Instant;

use crate::connection::Login;

/// Runs Ray Serve applications across Kubernetes clusters.
#[derive(Parser)]
#[command(name = "rayfleet", version)]
pub struct Cli {
    #[command(flatten)]
    pub login: Login,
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
        /// Store nothing, and show what the planner would do first
        #[arg(long, conflicts_with = "wait")]
        dry_run: bool,
        #[command(flatten)]
        wait: Wait,
    },
    /// Show services or members
    Get(GetOptions),
    /// Delete a service, or remove a member
    #[command(subcommand)]
    Delete(Delete),
    /// Follow and control a service's revisions
    #[command(subcommand)]
    Rollout(Rollout),
    /// Place no new copy in a member
    Cordon { member: String },
    /// Undo a cordon or a drain
    Uncordon { member: String },
    /// Cordon a member, and move its copies away
    Drain {
        member: String,
        #[command(flatten)]
        wait: Wait,
    },
    /// Move a service to a standby, or to a new copy, without losing a request
    Failover {
        service: String,
        /// The member to leave, if several copies are active
        #[arg(long, value_name = "MEMBER", default_value = "", hide_default_value = true)]
        from: String,
        /// The member of the standby [default: the best]
        #[arg(long, value_name = "MEMBER", default_value = "", hide_default_value = true)]
        to: String,
    },
    /// Move a service back to a member that it prefers
    Failback { service: String },
    /// Stop all placements, rollouts and deletions. Traffic still moves, and standbys still grow
    Freeze,
    /// Undo a freeze
    Unfreeze,
    /// Why a service's copies are where they are, why not elsewhere, and what it waits for
    Explain {
        service: String,
        #[command(flatten)]
        format: Output,
    },
    /// The decisions that have been made, with their evidence
    Events {
        /// Only this service's
        service: Option<String>,
        /// Only those about this member
        #[arg(long, default_value = "", hide_default_value = true)]
        member: String,
        /// Only the newest so many; 0 for all
        #[arg(long, default_value = "100")]
        limit: u32,
        #[command(flatten)]
        format: Output,
    },
    /// What would move where if members died, and what would not fit
    WhatIf {
        /// A member, or all with a label; may be repeated
        #[arg(long, value_name = "MEMBER|LABEL=VALUE", required = true)]
        lose: Vec<String>,
        #[command(flatten)]
        format: Output,
    },
    /// Let an agent or a gateway join, or give a person or a program a role
    #[command(subcommand)]
    Token(Token),
    /// The keys and tokens that are trusted
    Identities(Output),
    /// Stop trusting a key or a token, and end its streams
    Revoke {
        /// Such as member/east or editor/ci, or an id from `identities`
        #[arg(value_name = "ROLE/NAME|ID")]
        subject: String,
    },
    /// Let a rebuilt cluster take a member's name
    #[command(subcommand)]
    Reset(Reset),
    /// The fleet's certificate authority
    #[command(subcommand)]
    Ca(Ca),
    /// Renew the config, or write parts of it elsewhere
    Credentials(CredentialsOptions),
    /// Save the whole store, for `rayfleet-control-plane restore`
    Backup {
        #[arg(value_name = "FILE")]
        out: PathBuf,
    },
    /// How the members differ from the stored plans, as after a restore
    Differences(Output),
}

#[derive(Subcommand)]
pub enum Reset {
    /// Revoke its key, and let another cluster join in its name
    Member { name: String },
}

#[derive(Subcommand)]
pub enum Ca {
    /// Replace it. Agents and gateways that connect during the overlap follow by themselves
    Rotate(RotateOptions),
}

#[derive(Args)]
pub struct RotateOptions {
    /// A CA of your own, in PEM [default: a new one]
    #[arg(long, value_name = "FILE", requires = "key")]
    pub cert: Option<PathBuf>,
    /// Its key, in PKCS #8 PEM
    #[arg(long, value_name = "FILE", requires = "cert")]
    pub key: Option<PathBuf>,
    /// How long the old one is still trusted
    #[arg(long, default_value = "24h", value_parser = humantime::parse_duration)]
    pub overlap: Duration,
}

#[derive(Args)]
#[group(required = true)]
pub struct CredentialsOptions {
    /// Bring its certificate, its CAs and its addresses up to date
    #[arg(long)]
    pub renew: bool,
    /// Write its certificates and its key as PEM files, for grpcurl and other clients
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    /// Write a config with no secret in it, for those who have a --token
    #[arg(long, value_name = "FILE")]
    pub public: Option<PathBuf>,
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
        /// Leave its copies running, as plain RayServices
        #[arg(long)]
        orphan: bool,
        #[command(flatten)]
        wait: Wait,
    },
    /// Take a member out of the fleet. Its copies keep running unless it was drained
    #[command(alias = "members")]
    Member { name: String },
}

#[derive(Subcommand)]
pub enum Rollout {
    /// How far it has come. Fails if the revision has
    Status {
        name: String,
        #[command(flatten)]
        wait: Wait,
    },
    /// The revisions that are kept
    History {
        name: String,
        #[command(flatten)]
        format: Output,
    },
    /// Give the new revision to no further copy
    Pause { name: String },
    /// Undo a pause
    Resume { name: String },
    /// Change the spec back to an earlier revision
    Undo {
        name: String,
        /// [default: the last good one, or the one before that]
        #[arg(long, value_name = "NUMBER")]
        to_revision: Option<u32>,
        #[command(flatten)]
        wait: Wait,
    },
}

#[derive(Args)]
pub struct Output {
    #[arg(short, long, default_value = "table")]
    pub output: Format,
}

#[derive(Subcommand)]
pub enum Token {
    /// Print a token for --join, or with --user an API token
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
    /// For a person or a program, whom events call by this name
    #[arg(long, value_name = "NAME", group = "subject", requires = "role")]
    pub user: Option<String>,
    #[arg(long, conflicts_with_all = ["member", "gateway"], value_parser = ["admin", "editor", "viewer"])]
    pub role: Option<String>,
    /// Where an editor or a viewer is one; * for everywhere
    #[arg(long, value_name = "NAME,...", requires = "role", value_delimiter = ',')]
    pub namespaces: Vec<String>,
    /// The member can report only addresses in this range; may be repeated
    #[arg(long, value_name = "CIDR", conflicts_with_all = ["gateway", "user"])]
    pub address_range: Vec<String>,
    /// A label for the member; may be repeated
    #[arg(long, value_name = "K=V", conflicts_with_all = ["gateway", "user"], value_parser = label)]
    pub label: Vec<(String, String)>,
    /// How long the token can be used
    #[arg(long, default_value = "24h", value_parser = humantime::parse_duration)]
    pub ttl: Duration,
}

fn label(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(key, value)| (key.to_owned(), value.to_owned())).ok_or("expected KEY=VALUE")
}
