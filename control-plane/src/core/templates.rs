//! Compute templates, which are stored once for the whole fleet.

use std::collections::BTreeMap;

use rayfleet_kuberay_api::{ComputeTemplate, Templates};
use rayfleet_resources::names::ObjectKey;
use rpds::RedBlackTreeMapSync;

use super::step::{Step, Subject};
use crate::{
    error::{Error, Result},
    reasons::Action,
};

const MAX_TEMPLATES: usize = 10_000;
const MAX_TEMPLATE_BYTES: usize = 16 << 10;

/// By `NAMESPACE/NAME`.
#[derive(Clone)]
pub struct ComputeTemplates(RedBlackTreeMapSync<String, ComputeTemplate>);

impl ComputeTemplates {
    pub(super) fn new(stored: BTreeMap<String, ComputeTemplate>) -> Self {
        Self(stored.into_iter().collect())
    }

    pub fn iter(&self) -> impl Iterator<Item = &ComputeTemplate> {
        self.0.values()
    }

    pub fn in_namespace(&self, namespace: &str) -> Templates {
        let own = self.iter().filter(|template| template.namespace == namespace);
        own.map(|template| (template.name.clone(), template.clone())).collect()
    }

    pub fn require(&self, key: &ObjectKey) -> Result<&ComputeTemplate> {
        self.0
            .get(&key.to_string())
            .ok_or_else(|| Error::NotFound(format!("there is no compute template {key}")))
    }

    pub(super) fn create(&mut self, template: ComputeTemplate, step: &mut Step) -> Result<()> {
        let key = ObjectKey::new(&template.namespace, &template.name);
        if self.require(&key).is_ok() {
            return Err(Error::AlreadyExists(format!(
                "the compute template {key} exists already"
            )));
        }
        if self.0.size() >= MAX_TEMPLATES || serde_json::json!(template).to_string().len() > MAX_TEMPLATE_BYTES {
            let limit = format!("there can be {MAX_TEMPLATES} compute templates, of {MAX_TEMPLATE_BYTES} bytes each");
            return Err(Error::LimitReached(limit));
        }
        step.put(&key, &template);
        self.0.insert_mut(key.to_string(), template);
        step.record(Subject::Fleet, Action::TemplateCreated { template: key });
        Ok(())
    }

    pub(super) fn delete(&mut self, key: ObjectKey, step: &mut Step) -> Result<()> {
        self.require(&key)?;
        step.delete::<ComputeTemplate>(&key);
        self.0.remove_mut(&key.to_string());
        step.record(Subject::Fleet, Action::TemplateDeleted { template: key });
        Ok(())
    }
}
