//! `diff`: what an apply would change, as the control plane works it out.

use anyhow::{Error, Result};
use rayfleet_proto::{ApplyServicesRequest, FleetService, GetServiceRequest};
use serde_json::json;
use similar::TextDiff;

use crate::{
    commands::Files,
    connection::Login,
    exit::Differs,
    output::{self, Colour},
};

/// Only what its author decides.
fn text(service: Option<&FleetService>) -> Result<String> {
    let Some((service, metadata)) = service.and_then(|it| Some((it, it.metadata.as_ref()?))) else {
        return Ok(String::new());
    };
    output::yaml(
        json!({"metadata": {"labels": metadata.labels, "annotations": metadata.annotations}, "spec": service.spec}),
    )
}

pub async fn diff(login: &Login, files: &Files) -> Result<()> {
    let (manifests, namespace) = (files.read()?, login.namespace().to_owned());
    let (mut client, mut differs) = (login.client().await?, false);
    let request = ApplyServicesRequest { manifests, namespace, dry_run: true, take_over: true, ..Default::default() };
    let response = client.apply_services(request).await?.into_inner();
    response.warnings.iter().for_each(|warning| output::warning(warning));
    for applied in response.services.into_iter().filter(|applied| applied.outcome != "unchanged") {
        let name = applied.service.unwrap_or_default();
        let request = GetServiceRequest { namespace: name.namespace.clone(), name: name.name.clone() };
        let live =
            if applied.outcome == "created" { None } else { client.get_service(request).await?.into_inner().service };
        let (old, new) = (text(live.as_ref())?, text(applied.proposed.as_deref())?);
        differs |= old != new;
        let patch = TextDiff::from_lines(&old, &new)
            .unified_diff()
            .header(&format!("live/{name}"), &format!("applied/{name}"))
            .to_string();
        for line in patch.lines() {
            let colour = [('-', Colour::Red), ('+', Colour::Green), ('@', Colour::Yellow)]
                .into_iter()
                .find(|(sign, _)| line.starts_with(*sign));
            output::write(
                (output::paint(&output::printable(line), colour.map(|(_, colour)| colour)) + "\n").as_bytes(),
            )?;
        }
    }
    if differs { Err(Error::msg(Differs)) } else { Ok(()) }
}
