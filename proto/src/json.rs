//! JSON to and from `google.protobuf.Struct`, in which every number is a double.

use pbjson_types::{ListValue, NullValue, Struct, value::Kind};
use serde_json::Value;

/// Converts a JSON object to a `Struct`. `None` for any other value.
pub fn to_struct(value: Value) -> Option<Struct> {
    let Value::Object(fields) = value else { return None };
    Some(Struct {
        fields: fields
            .into_iter()
            .map(|(name, field)| (name, to_value(field)))
            .collect(),
    })
}

fn to_value(value: Value) -> pbjson_types::Value {
    let kind = match value {
        Value::Null => Some(Kind::NullValue(NullValue::NullValue.into())),
        Value::Bool(flag) => Some(Kind::BoolValue(flag)),
        Value::Number(number) => number.as_f64().map(Kind::NumberValue),
        Value::String(text) => Some(Kind::StringValue(text)),
        Value::Array(items) => Some(Kind::ListValue(ListValue {
            values: items.into_iter().map(to_value).collect(),
        })),
        object @ Value::Object(_) => to_struct(object).map(Kind::StructValue),
    };
    pbjson_types::Value { kind }
}

/// Turns `2.0` back into `2`, everywhere in the value.
pub fn restore_integers(value: &mut Value) {
    const LARGEST_EXACT: f64 = (1u64 << f64::MANTISSA_DIGITS) as f64;
    match value {
        Value::Number(number) => {
            if let Some(whole) = number
                .as_f64()
                .filter(|float| float.fract() == 0.0 && float.abs() < LARGEST_EXACT)
            {
                *number = (whole as i64).into();
            }
        }
        Value::Array(items) => items.iter_mut().for_each(restore_integers),
        Value::Object(fields) => fields.values_mut().for_each(restore_integers),
        _ => {}
    }
}
