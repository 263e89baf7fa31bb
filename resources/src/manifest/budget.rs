//! What one apply may grow to. A YAML alias, and a ConfigMap that many services name, make a small input large.

use std::collections::BTreeMap;

use serde_json::Value;

const MAX_NODES: usize = 1_000_000;
const MAX_TEXT_BYTES: usize = 32 << 20;

#[derive(Default)]
pub struct Budget {
    nodes: usize,
    text_bytes: usize,
}

impl Budget {
    pub fn charge_document(&mut self, value: &Value) {
        self.nodes += 1;
        match value {
            Value::String(text) => self.text_bytes += text.len(),
            Value::Array(items) => items.iter().for_each(|item| self.charge_document(item)),
            Value::Object(fields) => {
                for (name, field) in fields {
                    self.nodes += 1;
                    self.text_bytes += name.len();
                    self.charge_document(field);
                }
            }
            _ => {}
        }
    }

    pub fn charge_config_map(&mut self, data: &BTreeMap<String, String>) {
        self.nodes += 2 * data.len();
        self.text_bytes += data.iter().map(|(name, text)| name.len() + text.len()).sum::<usize>();
    }

    pub fn check(&self) -> Result<(), String> {
        if self.nodes <= MAX_NODES && self.text_bytes <= MAX_TEXT_BYTES {
            return Ok(());
        }
        Err(format!(
            "with its aliases expanded, and each ConfigMap or companion counted for every service that gets it, the input \
             has more than {MAX_NODES} keys and values or {MAX_TEXT_BYTES} bytes of text; apply it in parts"
        ))
    }
}
