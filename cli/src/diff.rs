//! `diff`: what an apply would change, as the control plane works it out.

use anyhow::{Error, Result};
use rayfleet_proto::{ApplyServicesRequest, FleetService, GetServiceRequest};
use serde_json::json;
use similar::TextDiff;

use crate::{
    commands::Files,
    connection::GlobalOptions,
    exit::DifferencesFound,
    output::{self, Colour},
};

/// The parts of a service that its manifest sets, as YAML. Empty for `None`.
fn comparable_yaml(service: Option<&FleetService>) -> Result<String> {
    let Some(FleetService {
        metadata: Some(metadata),
        spec,
        ..
    }) = service
    else {
        return Ok(String::new());
    };
    output::yaml(json!({"metadata": {"labels": metadata.labels, "annotations": metadata.annotations}, "spec": spec}))
}

pub async fn diff(globals: &GlobalOptions, files: &Files) -> Result<()> {
    let manifests = files.read()?;
    let namespace = globals.namespace().to_owned();
    let mut client = globals.client().await?;
    let mut differs = false;
    let request = ApplyServicesRequest {
        manifests,
        namespace,
        dry_run: true,
        take_over: true,
        ..Default::default()
    };
    let response = client.apply_services(request).await?.into_inner();
    response.warnings.iter().for_each(|warning| output::warning(warning));
    for applied in response
        .services
        .into_iter()
        .filter(|applied| applied.outcome != "unchanged")
    {
        let name = applied.service.unwrap_or_default();
        let request = GetServiceRequest {
            namespace: name.namespace.clone(),
            name: name.name.clone(),
        };
        let live = if applied.outcome == "created" {
            None
        } else {
            client.get_service(request).await?.into_inner().service
        };
        let old = comparable_yaml(live.as_ref())?;
        let new = comparable_yaml(applied.proposed.as_deref())?;
        differs |= old != new;
        let patch = TextDiff::from_lines(&old, &new)
            .unified_diff()
            .header(&format!("live/{name}"), &format!("applied/{name}"))
            .to_string();
        for line in patch.lines() {
            let colour = match line.chars().next() {
                Some('-') => Some(Colour::Red),
                Some('+') => Some(Colour::Green),
                Some('@') => Some(Colour::Yellow),
                _ => None,
            };
            output::write((output::colourize(&output::sanitize(line), colour) + "\n").as_bytes())?;
        }
        for restart in &applied.restarts {
            output::line(format_args!("# {name}: {restart}"))?;
        }
    }
    if differs {
        Err(Error::msg(DifferencesFound))
    } else {
        Ok(())
    }
}
