//! Contexts: named connection settings and a namespace for each fleet, saved in the user's config folder.

use std::{collections::BTreeMap, env, path::PathBuf};

use anyhow::{Context as _, Result, ensure};
use rayfleet_startup::{files, token::JoinToken};
use serde::{Deserialize, Serialize};
use tonic::Status;

use crate::{commands::ContextAction, connection::GlobalOptions, output};

const FORMAT: u32 = 1;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Context {
    /// The path of the config file. Its contents are not copied, since a control plane renews its own `admin.yaml`.
    pub config: Option<PathBuf>,
    pub token: Option<String>,
    pub namespace: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Contexts {
    format: u32,
    pub current: Option<String>,
    all: BTreeMap<String, Context>,
}

fn folder() -> Option<PathBuf> {
    let base = env::var_os("XDG_CONFIG_HOME")
        .filter(|path| !path.is_empty())
        .map(PathBuf::from);
    Some(
        base.or_else(|| Some(env::home_dir()?.join(".config")))?
            .join("rayfleet"),
    )
}

impl Contexts {
    pub fn read() -> Result<Self> {
        let empty = Self {
            format: FORMAT,
            current: None,
            all: BTreeMap::new(),
        };
        let Some(path) = folder()
            .map(|folder| folder.join("contexts.json"))
            .filter(|path| path.exists())
        else {
            return Ok(empty);
        };
        let json = files::read_if_present(&path)?;
        json.map_or(Ok(empty), |json| {
            files::decode_versioned(&json, FORMAT).with_context(|| format!("reading {}", path.display()))
        })
    }

    fn save(&self) -> Result<()> {
        let folder = folder().context("there is no home folder to keep contexts in")?;
        files::create_private_dir(&folder)?;
        files::write_private(&folder.join("contexts.json"), &serde_json::to_vec_pretty(self)?)
    }

    pub fn get(&self, name: &str) -> Result<&Context> {
        Ok(self
            .all
            .get(name)
            .ok_or_else(|| Status::not_found(format!("there is no context {name:?}; see `rayfleet context list`")))?)
    }
}

pub fn run(globals: &GlobalOptions, action: ContextAction) -> Result<()> {
    let mut contexts = Contexts::read()?;
    let message = match action {
        ContextAction::List => {
            let rows = contexts.all.iter().map(|(name, it)| {
                let is_current = if contexts.current.as_ref() == Some(name) {
                    "*"
                } else {
                    " "
                };
                let config = it
                    .config
                    .as_ref()
                    .map(|path| path.display().to_string())
                    .unwrap_or_default();
                [
                    is_current.to_owned(),
                    name.clone(),
                    it.namespace.clone().unwrap_or_default(),
                    config,
                    it.token.is_some().to_string(),
                ]
            });
            return output::table(["CURRENT", "NAME", "NAMESPACE", "CONFIG", "TOKEN"], rows);
        }
        ContextAction::Set { name } => {
            let given = globals.to_context()?;
            let context = contexts.all.entry(name.clone()).or_default();
            // An OIDC token does not hold the control plane's address, so it needs the saved config.
            let needs_config = given
                .token
                .as_ref()
                .is_some_and(|token| token.parse::<JoinToken>().is_err());
            if given.config.is_some() || given.token.is_some() {
                if given.config.is_some() || !needs_config {
                    context.config = given.config;
                }
                context.token = given.token;
            }
            if given.namespace.is_some() {
                context.namespace = given.namespace;
            }
            ensure!(
                context.config.is_some() || context.token.is_some(),
                "a new context needs --config or --token"
            );
            contexts.current.get_or_insert_with(|| name.clone());
            format!("{name} is set")
        }
        ContextAction::Use { name } => {
            contexts.get(&name)?;
            format!("{} is in use", contexts.current.insert(name))
        }
        ContextAction::Delete { name } => {
            contexts.get(&name)?;
            contexts.all.remove(&name);
            if contexts.current.as_ref() == Some(&name) {
                contexts.current = None;
            }
            format!("{name} is deleted")
        }
    };
    contexts.save()?;
    output::line(message)
}
