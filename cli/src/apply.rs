//! `validate` and `apply`.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

use anyhow::{Context, Result, ensure};
use rayfleet_proto::{ApplyServicesRequest, Manifest};
use rayfleet_resources::manifest::{self, MAX_INPUT_BYTES, Source};

use crate::{
    Client,
    commands::{Files, Wait},
    get, output, watch,
};

impl Files {
    pub fn read(&self) -> Result<Vec<Manifest>> {
        let read = |path: &Path| {
            let name = if path == "-" { "standard input".to_owned() } else { path.display().to_string() };
            Ok(Manifest { text: read_text(path).with_context(|| name.clone())?, name })
        };
        self.paths.iter().map(|path| read(path)).collect()
    }
}

fn read_text(path: &Path) -> Result<String> {
    let source: Box<dyn Read> = if path == "-" { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
    let mut bytes = Vec::new();
    source.take(MAX_INPUT_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() <= MAX_INPUT_BYTES, "it is larger than {MAX_INPUT_BYTES} bytes");
    // Windows PowerShell's `>` writes UTF-16, which kubectl takes too.
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let (pairs, odd) = bytes.as_chunks();
        String::from_utf16(&pairs.iter().copied().map(unit).collect::<Vec<_>>()).ok().filter(|_| odd.is_empty())
    };
    let text = match bytes.as_slice() {
        [0xFF, 0xFE, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xFE, 0xFF, rest @ ..] => utf16(rest, u16::from_be_bytes),
        _ => String::from_utf8(bytes).ok(),
    };
    text.context("it is not UTF-8 text; save it as UTF-8")
}

pub fn validate(manifests: &[Manifest], namespace: &str) -> Result<()> {
    let sources: Vec<_> = manifests.iter().map(|Manifest { name, text }| Source { name, text }).collect();
    let input = manifest::read(&sources, namespace)?;
    input.notices.iter().for_each(|notice| output::warning(notice));
    for submitted in input.services {
        submitted.service.warnings().iter().for_each(|warning| output::warning(warning));
        output::line(format_args!("{} is valid", submitted.service.key))?;
    }
    Ok(())
}

pub async fn apply(mut client: Client, request: ApplyServicesRequest, wait: Wait) -> Result<()> {
    let response = client.apply_services(request).await?.into_inner();
    response.warnings.iter().for_each(|warning| output::warning(warning));
    let applied: Vec<_> =
        response.services.iter().filter_map(|applied| Some((applied.service.as_ref()?, applied))).collect();
    for (service, applied) in &applied {
        output::line(format_args!(
            "{service} {}{}",
            applied.outcome,
            if applied.preview.is_some() { " (dry run)" } else { "" }
        ))?;
        applied.preview.iter().try_for_each(get::service_details)?;
    }
    if wait.wait {
        let deadline = wait.deadline();
        for (service, applied) in applied {
            watch::until_healthy(client.clone(), service, applied.generation, deadline).await?;
        }
    }
    Ok(())
}
