//! `compute_templates`.

use rayfleet_kuberay_api::ComputeTemplate;
use serde_json::json;
use tonic::Status;

use super::{Answer, Call, sparse};
use crate::api::{listing::shows, validation};

pub async fn create(call: Call) -> Result<Answer, Status> {
    let (template, warnings) = call.read(|it: &ComputeTemplate| &it.namespace)?;
    template.problems().into_result().map_err(validation::of_fields)?;
    let body = json!(template);
    call.api.fleet.order(&call.caller.actor, |fleet| Box::pin(fleet.create_template(template))).await?;
    Ok(Answer { body, warnings })
}

pub async fn get(Call { api, key, .. }: Call) -> Result<Answer, Status> {
    api.fleet.with(move |fleet| Ok(json!(fleet.template(&key)?).into())).await
}

pub async fn list(Call { api, caller, key, .. }: Call) -> Result<Answer, Status> {
    let shows = shows(caller, key.namespace)?;
    let all = api
        .fleet
        .with(move |fleet| Ok(fleet.templates().filter(|it| shows(&it.namespace)).cloned().collect::<Vec<_>>()));
    Ok(sparse(json!({"computeTemplates": all.await?})).into())
}

pub async fn delete(Call { api, caller, key, .. }: Call) -> Result<Answer, Status> {
    api.fleet.order(&caller.actor, |fleet| Box::pin(fleet.delete_template(key))).await.map(|()| json!({}).into())
}
