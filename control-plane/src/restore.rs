//! `rayfleet-control-plane restore`.

use std::{fs, io::Write, path::Path};

use anyhow::{Context, Result, bail, ensure};

use crate::{
    clock,
    options::{Backing, Storage},
    store::{
        Changes, Store, Writes, backup,
        records::{EventRecord, IdentityRecord, Record, Root, SettingsRecord, TokenRecord},
    },
};

const NOT_EMPTY: &str = "the store is not empty, and is left as it is: use another --data-dir or --etcd-prefix";

pub async fn run(from: &Path, storage: &Storage) -> Result<()> {
    let seal = storage.seal()?;
    let read = || {
        let stored = backup::decode(&fs::read(from)?)?;
        let root = Root::of(&stored)?.context("it holds no fleet")?;
        root.open_authority(&seal).map(|_| (stored, root))
    };
    let (mut stored, mut root) = read().with_context(|| format!("cannot restore {}", from.display()))?;
    let kept = stored.entries.clone().into_iter().filter(|(key, _)| !key.starts_with(TokenRecord::PREFIX));
    let (identities, mut changes) = (stored.take::<IdentityRecord>(), Changes::default());

    changes.put(
        "fleet",
        &SettingsRecord::after_restore(rayfleet_proto::Position { epoch: root.epoch, generation: stored.revision }),
    );
    root.start_epoch_above(0);
    root.seal(&seal)?;
    changes.put("", &root);
    let mut events = crate::fleet::Events::new(stored.take());
    let (reason, message) = ("Restored".to_owned(), format!("from a backup of revision {}", stored.revision));
    events.stage(&mut changes, EventRecord { time: clock::now(), reason, message, ..EventRecord::default() });

    let writes = kept.map(|(key, value)| (key, Some(value))).chain(changes.encode()?).collect();

    match storage.open(&seal)? {
        Backing::Embedded(store) => fill(&*store, writes).await?,
        Backing::Etcd(etcd) => {
            let Some(tenure) = etcd.campaign("restoring").await? else { bail!(NOT_EMPTY) };
            let outcome = tokio::select! {
                error = tenure.hold() => Err(error.into()),
                outcome = async { tenure.settle().await?; fill(&tenure, writes).await } => outcome,
            };
            tenure.resign().await;
            outcome?;
        }
    }

    let mut out = std::io::stdout();
    writeln!(out, "Restored the fleet {}. It is frozen, and its join tokens are void. It trusts:", root.id)?;
    for (id, IdentityRecord { name, grant, .. }) in identities {
        writeln!(out, "  {id:.12}  {}/{}", grant.role.as_str(), name.escape_debug())?;
    }
    Ok(writeln!(out, "Start the control plane, revoke what should not be there, and see `rayfleet differences`.")?)
}

async fn fill(store: &dyn Store, writes: Writes) -> Result<()> {
    ensure!(store.read().await? == Default::default(), NOT_EMPTY);
    Ok(store.commit(0, writes).await?)
}
