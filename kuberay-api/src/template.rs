//! Compute templates. A group gets a copy of its template's resources, so deleting the template does not affect it.

use std::collections::BTreeMap;

use rayfleet_resources::{Problems, names, quantity::Quantity};
use serde_json::{Value, json};

use crate::{ComputeTemplate, without_empty};

/// The compute templates of one namespace, by name.
pub type Templates = BTreeMap<String, ComputeTemplate>;

fn non_empty_or<'a>(text: &'a str, default: &'a str) -> &'a str {
    if text.is_empty() { default } else { text }
}

impl ComputeTemplate {
    pub fn problems(&self) -> Problems {
        let mut problems = Problems::default();
        problems.check("name", names::dns_subdomain(&self.name));
        problems.check("namespace", names::dns_label(&self.namespace));
        problems.require(self.cpu > 0, "cpu", "must be at least 1");
        problems.require(self.memory > 0, "memory", "must be at least 1");
        let has_unit = self.memory_unit.chars().all(char::is_alphabetic) && self.memory().parse::<Quantity>().is_ok();
        problems.require(has_unit, "memoryUnit", "must be a unit such as Mi or Gi");
        problems.check("gpuAccelerator", names::label_key(self.accelerator()));
        self.extended_resources
            .keys()
            .for_each(|name| problems.check("extendedResources", names::label_key(name)));
        problems
    }

    fn memory(&self) -> String {
        format!("{}{}", self.memory, non_empty_or(&self.memory_unit, "Gi"))
    }

    fn accelerator(&self) -> &str {
        non_empty_or(&self.gpu_accelerator, "nvidia.com/gpu")
    }

    pub(crate) fn resources(&self) -> Value {
        let mut amounts: Value = self
            .extended_resources
            .iter()
            .map(|(name, amount)| (name, amount.to_string()))
            .collect();
        amounts["cpu"] = self.cpu.to_string().into();
        amounts["memory"] = self.memory().into();
        if self.gpu > 0 {
            amounts[self.accelerator()] = self.gpu.to_string().into();
        }
        json!({"requests": amounts, "limits": amounts})
    }

    pub(crate) fn pod_tolerations(&self) -> Vec<Value> {
        let tolerations = self.tolerations.iter().map(|it| {
            let operator = if it.operator == "Exists" { "Exists" } else { "Equal" };
            let effect = if matches!(&*it.effect, "NoExecute" | "NoSchedule") {
                &it.effect
            } else {
                "PreferNoSchedule"
            };
            without_empty(json!({"key": it.key, "operator": operator, "value": it.value, "effect": effect}))
        });
        tolerations.collect()
    }
}
