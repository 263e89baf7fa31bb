//! The one place that reads YAML.

use serde_json::Value;

/// The documents in YAML or JSON text, read as kubectl reads them. Empty documents are left out.
pub fn documents(text: &str) -> Result<Vec<Value>, String> {
    // No snippet: these errors reach logs and statuses, and the text may be a Serve config.
    let options = serde_saphyr::options! { with_snippet: false, legacy_octal_numbers: true };
    let documents: Vec<Value> =
        serde_saphyr::from_multiple_with_options(text, options).map_err(|error| error.to_string())?;
    Ok(documents.into_iter().filter(|document| !document.is_null()).collect())
}

/// Kubernetes treats a field that is null as one that is absent.
pub(crate) fn drop_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(drop_nulls);
        }
        Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        _ => {}
    }
}
