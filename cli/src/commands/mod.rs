//! The command line.

pub mod inspect;

use std::{path::PathBuf, str::FromStr, time::Duration};

use clap::{ArgGroup, Args, Parser, Subcommand, ValueEnum, builder::ArgPredicate};

use rayfleet_proto::phases;

use self::inspect::{DashboardOptions, EventsOptions, LogsOptions, TopOptions};
use crate::connection::GlobalOptions;

/// Runs Ray Serve applications across Kubernetes clusters.
#[derive(Parser)]
#[command(name = "rayfleet", version)]
pub struct Cli {
    #[command(flatten)]
    pub globals: GlobalOptions,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Check manifests without a control plane
    Validate(Files),
    /// Create or update the services in manifests: all of them, or none
    Apply(ApplyOptions),
    /// Show what an apply would change. Exits with 1 if there are differences
    Diff(Files),
    /// List services, their pods, members, pinned clusters, gateway replicas, or the reports on drills and failovers
    Get(GetOptions),
    /// Show the details and the latest events of a service, a member or a pinned cluster
    Describe { kind: Kind, name: String },
    /// Show a summary of the whole fleet
    Status(Output),
    /// Show the requests, errors, latency, queue, replicas and tokens of each copy, live
    Top(TopOptions),
    /// Print the logs of a service's replicas, Serve controller or pods, from every member
    Logs(LogsOptions),
    /// Open Ray's dashboard of a copy on a local port, signed in and read-only
    Dashboard(DashboardOptions),
    /// Wait until services reach a given state
    Wait(WaitOptions),
    /// Delete services, or remove a member
    Delete(DeleteOptions),
    /// Follow and control a service's revisions
    #[command(subcommand)]
    Rollout(Rollout),
    /// Change a member's labels
    #[command(subcommand)]
    Label(Label),
    /// Stop placing new copies in a member
    Cordon { member: String },
    /// Undo a cordon or a drain
    Uncordon { member: String },
    /// Cordon a member, and move its copies away
    Drain {
        member: String,
        /// Change nothing, and show where each copy would go
        #[arg(long, conflicts_with = "wait")]
        dry_run: bool,
        #[command(flatten)]
        wait: Wait,
    },
    /// Move a service to a standby, or to a new copy, without losing a request
    Failover {
        service: String,
        /// The member to leave, if several copies are active
        #[arg(long, value_name = "MEMBER", default_value = "", hide_default_value = true)]
        from: String,
        /// The member whose standby takes over [default: the best standby]
        #[arg(long, value_name = "MEMBER", default_value = "", hide_default_value = true)]
        to: String,
        #[command(flatten)]
        wait: Wait,
    },
    /// Move a service back to a member that it prefers
    Failback {
        service: String,
        #[command(flatten)]
        wait: Wait,
    },
    /// Prove a failover with real traffic, and put everything back. Fails unless the drill passes
    Drill(DrillOptions),
    /// Stop all placements, rollouts and deletions. Traffic still moves, and standbys still grow
    Freeze,
    /// Undo a freeze
    Unfreeze,
    /// Show why a service's copies are where they are, why other members have none, and what the service waits for
    Explain {
        service: String,
        #[command(flatten)]
        format: Output,
    },
    /// List the control plane's decisions, with their evidence
    Events(EventsOptions),
    /// Show which copies would move if members died, and which would not fit
    WhatIf {
        /// The member to lose, or all members with a label; may be repeated
        #[arg(long, value_name = "MEMBER|LABEL=VALUE", required = true)]
        lose: Vec<String>,
        #[command(flatten)]
        format: Output,
    },
    /// Let an agent or a gateway join, or give a person or a program a role
    #[command(subcommand)]
    Token(Token),
    /// List the keys and tokens that are trusted
    Identities(Output),
    /// Stop trusting a key or a token, and end its streams
    Revoke {
        /// A role and a name, such as member/east or editor/ci, or an id from `identities`
        #[arg(value_name = "ROLE/NAME|ID")]
        subject: String,
    },
    /// Let a rebuilt cluster take a member's name
    #[command(subcommand)]
    Reset(Reset),
    /// Manage the fleet's certificate authority
    #[command(subcommand)]
    Ca(Ca),
    /// Renew the config's certificate, or export parts of the config
    Credentials(CredentialsOptions),
    /// Save the whole store, for `rayfleet-control-plane restore`
    Backup {
        /// Or - for standard output
        #[arg(value_name = "FILE")]
        out: PathBuf,
    },
    /// Show how the members differ from the stored plans, for example after a restore
    Differences(Output),
    /// Check rights, CRDs, versions, clocks, network paths, certificates and single points of failure. Fails if it finds an error
    Doctor(Output),
    /// Save the connection settings of several fleets, and switch between them
    #[command(subcommand)]
    Context(ContextAction),
    /// Print a shell completion script, as in `source <(rayfleet completion bash)`
    Completion { shell: clap_complete::Shell },
}

#[derive(Subcommand)]
pub enum ContextAction {
    /// Save --config, --token and --namespace under a name. The first context that is saved becomes the current one
    Set { name: String },
    /// Make a context the current one
    Use { name: String },
    /// List the contexts
    List,
    /// Delete a context
    Delete { name: String },
}

#[derive(Args)]
pub struct ApplyOptions {
    #[command(flatten)]
    pub files: Files,
    /// Adopt an existing RayService of the same name in a member that gets a copy. If its spec is the same, nothing
    /// restarts
    #[arg(long)]
    pub adopt: bool,
    /// Change a service although it comes from a FleetService object in Kubernetes
    #[arg(long)]
    pub take_over: bool,
    /// Fail if a service has changed since `get -o yaml` printed this manifest
    #[arg(long)]
    pub if_unchanged: bool,
    /// Store nothing, and show what the planner would do first
    #[arg(long, conflicts_with = "wait")]
    pub dry_run: bool,
    #[command(flatten)]
    pub wait: Wait,
}

#[derive(Args)]
#[command(group(ArgGroup::new("subject").required(true)))]
pub struct DrillOptions {
    #[arg(group = "subject")]
    pub service: Option<String>,
    /// Drill the loss of this member, for every service that has traffic there
    #[arg(long, group = "subject")]
    pub member: Option<String>,
    /// The member to treat as lost, if several of the service's copies are active
    #[arg(long, value_name = "MEMBER", conflicts_with_all = ["member", "stop"])]
    pub from: Option<String>,
    /// Abort a drill that is under way
    #[arg(long)]
    pub stop: bool,
    /// Return at once. The drill goes on, as it does if this command is interrupted
    #[arg(long, conflicts_with = "stop")]
    pub detach: bool,
    /// How long to wait for the drill
    #[arg(long, default_value = "1h", value_parser = humantime::parse_duration)]
    pub timeout: Duration,
}

#[derive(Args)]
pub struct WaitOptions {
    #[arg(value_name = "SERVICE", required = true)]
    pub names: Vec<String>,
    /// The state to wait for: healthy, delete, phase=PHASE or condition=TYPE[=False]. Waiting for healthy fails if the
    /// revision fails
    #[arg(long = "for", value_name = "STATE", default_value = "healthy")]
    pub target: WaitTarget,
    /// How long to wait
    #[arg(long, default_value = "30m", value_parser = humantime::parse_duration)]
    pub timeout: Duration,
}

#[derive(Clone)]
pub enum WaitTarget {
    Healthy,
    Deleted,
    Phase(String),
    Condition(String, String),
}

impl FromStr for WaitTarget {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let one_of = |word: &str, known: &[&str]| {
            let found = known.iter().find(|it| it.eq_ignore_ascii_case(word));
            found
                .map(ToString::to_string)
                .ok_or_else(|| format!("expected one of {}", known.join(", ")))
        };
        let condition = |kind, status| {
            Ok(Self::Condition(
                one_of(
                    kind,
                    &[
                        "Available",
                        "Placed",
                        "Progressing",
                        "Protected",
                        "Sufficient",
                        "Resumable",
                    ],
                )?,
                one_of(status, &["True", "False"])?,
            ))
        };
        match text.split('=').collect::<Vec<_>>()[..] {
            ["healthy"] => Ok(Self::Healthy),
            ["delete"] => Ok(Self::Deleted),
            ["phase", phase] => one_of(phase, &phases()).map(Self::Phase),
            ["condition", kind] => condition(kind, "True"),
            ["condition", kind, status] => condition(kind, status),
            _ => Err("expected healthy, delete, phase=PHASE or condition=TYPE[=False]".to_owned()),
        }
    }
}

#[derive(Args)]
#[command(subcommand_negates_reqs = true)]
pub struct DeleteOptions {
    #[command(subcommand)]
    pub target: Option<Delete>,
    /// Delete the services in this file or folder, or in standard input for -; may be repeated
    #[arg(short = 'f', long = "filename", value_name = "FILE", required = true)]
    pub paths: Vec<PathBuf>,
    /// Read subfolders too
    #[arg(short = 'R', long)]
    pub recursive: bool,
    #[command(flatten)]
    pub flags: DeleteFlags,
}

#[derive(Args)]
pub struct DeleteFlags {
    /// Leave the copies running, as plain RayServices
    #[arg(long)]
    pub orphan: bool,
    /// Delete a service although it comes from a FleetService object in Kubernetes
    #[arg(long)]
    pub take_over: bool,
    /// Succeed even if a service does not exist
    #[arg(long)]
    pub ignore_not_found: bool,
    #[command(flatten)]
    pub wait: Wait,
}

#[derive(Subcommand)]
pub enum Reset {
    /// Revoke a member's key, and let another cluster join under its name
    Member { name: String },
}

#[derive(Subcommand)]
pub enum Ca {
    /// Replace the CA. Agents and gateways that connect during the overlap switch to the new one automatically
    Rotate(RotateOptions),
}

#[derive(Args)]
pub struct RotateOptions {
    /// The certificate of your own CA, in PEM [default: a newly generated CA]
    #[arg(long, value_name = "FILE", requires = "key")]
    pub cert: Option<PathBuf>,
    /// The private key of that CA, in PKCS #8 PEM
    #[arg(long, value_name = "FILE", requires = "cert")]
    pub key: Option<PathBuf>,
    /// How long the old CA is still trusted
    #[arg(long, default_value = "24h", value_parser = humantime::parse_duration)]
    pub overlap: Duration,
}

#[derive(Args)]
#[group(required = true)]
pub struct CredentialsOptions {
    /// Update the config's certificate, trusted CAs and control plane addresses
    #[arg(long)]
    pub renew: bool,
    /// Print the config with its private key, for example to copy it out of a pod
    #[arg(long, conflicts_with_all = ["renew", "out", "public"])]
    pub print: bool,
    /// Write the config's certificates and private key as PEM files, for grpcurl and other clients
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    /// Write a config that holds no secret, for users who have a --token
    #[arg(long, value_name = "FILE")]
    pub public: Option<PathBuf>,
}

#[derive(Args)]
pub struct Files {
    /// A YAML or JSON file, a folder of such files, or - for standard input; may be repeated
    #[arg(short = 'f', long = "filename", value_name = "FILE", required = true)]
    pub paths: Vec<PathBuf>,
    /// Read subfolders too
    #[arg(short = 'R', long)]
    pub recursive: bool,
}

#[derive(Args)]
pub struct Wait {
    /// Wait until the change is complete in every member
    #[arg(long)]
    pub wait: bool,
    /// How long --wait waits
    #[arg(long, default_value = "30m", value_parser = humantime::parse_duration)]
    pub timeout: Duration,
}

#[derive(Args)]
pub struct GetOptions {
    pub kind: Kind,
    /// For pods and drills, this is a service's name
    pub name: Option<String>,
    /// Look in every namespace
    #[arg(short = 'A', long, conflicts_with = "name")]
    pub all_namespaces: bool,
    /// Show only the objects with these labels, as in tier=gpu,env!=dev
    #[arg(short = 'l', long, conflicts_with = "name")]
    pub selector: Option<String>,
    /// Show only the services or pods in this member, or the drills and failovers that lost it
    #[arg(long)]
    pub member: Option<String>,
    /// Show only the services in this phase
    #[arg(long, conflicts_with = "name", value_parser = phases())]
    pub phase: Option<String>,
    /// Keep running, and print each object again when it changes
    #[arg(short, long)]
    pub watch: bool,
    #[arg(short, long, default_value = "table")]
    pub output: Format,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Kind {
    #[value(alias = "service", alias = "svc")]
    Services,
    #[value(alias = "member")]
    Members,
    #[value(alias = "cluster")]
    Clusters,
    #[value(alias = "gateway")]
    Gateways,
    #[value(alias = "drill", alias = "failovers")]
    Drills,
    #[value(alias = "pod", alias = "po")]
    Pods,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Format {
    Table,
    Wide,
    Json,
    Yaml,
}

#[derive(Subcommand)]
pub enum Delete {
    /// Drain a service's copies, then delete them
    #[command(alias = "services", alias = "svc")]
    Service {
        #[arg(value_name = "NAME", required = true)]
        names: Vec<String>,
        #[command(flatten)]
        flags: DeleteFlags,
    },
    /// Take a member out of the fleet. Its copies keep running unless it was drained
    #[command(alias = "members")]
    Member { name: String },
}

#[derive(Subcommand)]
pub enum Rollout {
    /// Show the progress of a rollout. Fails if the revision has failed
    Status {
        name: String,
        #[command(flatten)]
        wait: Wait,
    },
    /// List a service's stored revisions
    History {
        name: String,
        #[command(flatten)]
        format: Output,
    },
    /// Stop updating further copies to the new revision
    Pause { name: String },
    /// Undo a pause
    Resume { name: String },
    /// Change the spec back to an earlier revision
    Undo {
        name: String,
        /// The revision to restore [default: the last good revision or, if that is the current one, the latest earlier
        /// one that has not failed]
        #[arg(long, value_name = "NUMBER")]
        to_revision: Option<u32>,
        #[command(flatten)]
        wait: Wait,
    },
    /// Try a failed revision again, under a new number
    Retry {
        name: String,
        #[command(flatten)]
        wait: Wait,
    },
    /// Give every copy a new RayCluster, as carefully as any other revision
    Restart {
        name: String,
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
    /// Print a token for --join, with --user an API token, or with --client a client key
    Create(TokenOptions),
}

#[derive(Args)]
#[command(group(ArgGroup::new("subject").required(true)))]
pub struct TokenOptions {
    /// Make a join token for the agent of one cluster, which becomes the member of this name
    #[arg(long, value_name = "NAME", group = "subject")]
    pub member: Option<String>,
    /// Make a join token for any number of replicas of the gateway of this name
    #[arg(long, value_name = "NAME", group = "subject")]
    pub gateway: Option<String>,
    /// Make an API token for a person or a program. Events record its actions under this name
    #[arg(long, value_name = "NAME", group = "subject", requires = "role")]
    pub user: Option<String>,
    /// Make a key with which a client calls the services that have `traffic.access: Key`
    #[arg(long, value_name = "NAME", group = "subject", requires = "services")]
    pub client: Option<String>,
    /// The services that the client may call
    #[arg(long, value_name = "NAMESPACE/NAME,...", conflicts_with_all = ["member", "gateway", "user"], value_delimiter = ',')]
    pub services: Vec<String>,
    #[arg(long, conflicts_with_all = ["member", "gateway", "client"], value_parser = ["admin", "editor", "viewer"])]
    pub role: Option<String>,
    /// The namespaces in which an editor or a viewer has that role; * means all
    #[arg(long, value_name = "NAME,...", requires = "role", value_delimiter = ',')]
    pub namespaces: Vec<String>,
    /// Accept only addresses in this range from the member; may be repeated
    #[arg(long, value_name = "CIDR", conflicts_with_all = ["gateway", "user", "client"])]
    pub address_range: Vec<String>,
    /// A label for the member; may be repeated
    #[arg(long, value_name = "K=V", conflicts_with_all = ["gateway", "user", "client"], value_parser = label)]
    pub label: Vec<(String, String)>,
    /// Print the whole `helm install` line, for the charts in this folder or oci:// repository
    #[arg(long, value_name = "CHARTS", num_args = 0..=1, default_missing_value = "./charts", conflicts_with_all = ["user", "client"])]
    pub helm: Option<String>,
    /// How long the token can be used. For a client the default is 365d
    #[arg(long, default_value = "24h", default_value_if("client", ArgPredicate::IsPresent, "365d"), value_parser = humantime::parse_duration)]
    pub ttl: Duration,
}

#[derive(Subcommand)]
pub enum Label {
    /// Set or remove labels. A number in rayfleet.dev/cost makes a member the later choice among equals
    #[command(alias = "members")]
    Member {
        name: String,
        /// KEY=VALUE sets a label, and KEY- removes it
        #[arg(required = true, value_name = "KEY=VALUE|KEY-", value_parser = label_change)]
        changes: Vec<(String, Option<String>)>,
    },
}

/// The value is `None` for a removal.
fn label_change(text: &str) -> Result<(String, Option<String>), &'static str> {
    match (text.split_once('='), text.strip_suffix('-')) {
        (Some((key, value)), _) => Ok((key.to_owned(), Some(value.to_owned()))),
        (None, Some(key)) => Ok((key.to_owned(), None)),
        (None, None) => Err("write KEY=VALUE to set a label, or KEY- to remove one"),
    }
}

fn label(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=')
        .map(|(key, value)| (key.to_owned(), value.to_owned()))
        .ok_or("expected KEY=VALUE")
}
