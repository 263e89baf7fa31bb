//! Reads and writes manifests as kubectl does.

use serde::de::DeserializeOwned;
use serde_json::Value;

pub(crate) fn read<T: DeserializeOwned>(text: &str) -> Result<Vec<T>, serde_saphyr::Error> {
    // One anchor may well be used a hundred times. The limits on nodes and text bound what aliases expand to.
    let budget = serde_saphyr::budget! { enforce_alias_anchor_ratio: false, max_merge_keys: usize::MAX };
    // No snippet: these errors reach logs and statuses, and the text may be a Serve config.
    let options = serde_saphyr::options! { budget: budget, with_snippet: false, legacy_octal_numbers: true };
    serde_saphyr::from_multiple_with_options(text, options)
}

/// The documents in YAML or JSON text, read as kubectl reads them. Empty documents are left out.
pub fn documents(text: &str) -> Result<Vec<Value>, String> {
    let documents = read::<Value>(text).or_else(|error| {
        let cause = error.to_string();
        match cause.split_once(", set DuplicateKeyPolicy in Options if acceptable") {
            Some((key, place)) => Err(format!("{key}{place}; remove one of the two")),
            None => json_stream(text).ok_or_else(|| {
                cause.replace(
                    "rejected by the configured policy",
                    "has no JSON form; put it in quotes,",
                )
            }),
        }
    })?;
    documents.iter().try_for_each(check_depth)?;
    Ok(documents.into_iter().filter(|document| !document.is_null()).collect())
}

/// Refuses a value that is nested too deeply to be read back. serde_json reads 128 levels, and stored records and
/// messages add a few of their own.
pub(crate) fn check_depth(value: &Value) -> Result<(), String> {
    const MAX_DEPTH: usize = 64;
    if depth(value) > MAX_DEPTH {
        return Err(format!("it is nested more than {MAX_DEPTH} deep"));
    }
    Ok(())
}

/// How many lists and objects are inside one another.
pub fn depth(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
        Value::Object(fields) => 1 + fields.values().map(depth).max().unwrap_or(0),
        _ => 0,
    }
}

/// Parses JSON that is not valid YAML: objects with no separator, as `jq` prints them, and strings with control
/// characters.
fn json_stream(text: &str) -> Option<Vec<Value>> {
    const MAX_DOCUMENTS: usize = 1024;
    let values = serde_json::Deserializer::from_str(text.trim_start_matches('\u{feff}')).into_iter();
    let values = values.take(MAX_DOCUMENTS + 1).collect::<Result<Vec<Value>, _>>().ok()?;
    ((1..=MAX_DOCUMENTS).contains(&values.len()) && values.iter().all(Value::is_object)).then_some(values)
}

/// Writes YAML that [`documents`] and kubectl read back as the same value.
pub fn write(value: &Value) -> Result<String, serde_saphyr::SerializeError> {
    // Folding would make a change of one word look like a change of many lines.
    serde_saphyr::to_string_with_options(value, serde_saphyr::ser_options! { folded_wrap_chars: usize::MAX })
}

/// Removes null fields and turns `1.0` into `1`, since Kubernetes makes no difference between those.
pub fn normalize(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(normalize);
        }
        Value::Array(items) => items.iter_mut().for_each(normalize),
        Value::Number(number) if number.is_f64() => {
            if let Some(whole) = number
                .as_f64()
                .filter(|float| float.fract() == 0.0 && float.abs() < 1e15)
            {
                *number = (whole as i64).into();
            }
        }
        _ => {}
    }
}
