//! Compute templates, which are stored once for the whole fleet.

use rayfleet_kuberay_api::{ComputeTemplate, Templates};
use rayfleet_resources::names::ObjectKey;
use tonic::Status;

use super::Coordinator;

const MAX_TEMPLATES: usize = 10_000;
const MAX_TEMPLATE_BYTES: usize = 16 << 10;

impl Coordinator {
    pub fn templates(&self) -> impl Iterator<Item = &ComputeTemplate> {
        self.templates.values()
    }

    pub fn templates_in(&self, namespace: &str) -> Templates {
        self.templates().filter(|it| it.namespace == namespace).map(|it| (it.name.clone(), it.clone())).collect()
    }

    pub fn template(&self, key: &ObjectKey) -> Result<&ComputeTemplate, Status> {
        self.templates
            .get(&key.to_string())
            .ok_or_else(|| Status::not_found(format!("there is no compute template {key}")))
    }

    pub async fn create_template(&mut self, template: ComputeTemplate) -> Result<(), Status> {
        let key = ObjectKey::new(&template.namespace, &template.name);
        if self.template(&key).is_ok() {
            return Err(Status::already_exists(format!("the compute template {key} exists already")));
        }
        if self.templates.len() >= MAX_TEMPLATES || serde_json::json!(template).to_string().len() > MAX_TEMPLATE_BYTES {
            let limit = format!("there can be {MAX_TEMPLATES} compute templates, of {MAX_TEMPLATE_BYTES} bytes each");
            return Err(Status::resource_exhausted(limit));
        }
        let mut changes = self.order(None, "", "TemplateCreated", key.to_string());
        changes.put(&key, &template);
        self.writer.commit(changes).await?;
        self.templates.insert(key.to_string(), template);
        Ok(())
    }

    pub async fn delete_template(&mut self, key: ObjectKey) -> Result<(), Status> {
        self.template(&key)?;
        let mut changes = self.order(None, "", "TemplateDeleted", key.to_string());
        changes.delete::<ComputeTemplate>(&key);
        self.writer.commit(changes).await?;
        self.templates.remove(&key.to_string());
        Ok(())
    }
}
