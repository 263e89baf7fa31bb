//! `compute_templates`.

use rayfleet_kuberay_api::ComputeTemplate;
use serde_json::json;

use super::{Answer, Call, without_empty};
use crate::{core::Command, error::Result, query::services::NamespaceFilter};

pub async fn create(call: Call) -> Result<Answer> {
    let (template, warnings) = call.parse_body(|template: &ComputeTemplate| &template.namespace)?;
    template.problems().into_result()?;
    let body = json!(template);
    call.fleet
        .command(&call.caller.actor, Command::CreateTemplate(template.into()))
        .await?;
    Ok(Answer { body, warnings })
}

pub async fn get(Call { fleet, key, .. }: Call) -> Result<Answer> {
    fleet
        .query(move |data, _| Ok(json!(data.templates.require(&key)?).into()))
        .await
}

pub async fn list(Call { fleet, caller, key, .. }: Call) -> Result<Answer> {
    let namespaces = NamespaceFilter::new(caller, key.namespace)?;
    let listed = fleet.query(move |data, _| {
        let templates: Vec<_> = data
            .templates
            .iter()
            .filter(|template| namespaces.shows(&template.namespace))
            .collect();
        Ok(without_empty(json!({"computeTemplates": templates})).into())
    });
    listed.await
}

pub async fn delete(Call { fleet, caller, key, .. }: Call) -> Result<Answer> {
    fleet.command(&caller.actor, Command::DeleteTemplate(key)).await?;
    Ok(json!({}).into())
}
