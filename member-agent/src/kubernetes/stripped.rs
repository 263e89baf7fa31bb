//! Reads an object without its `managedFields`, which are half of a pod's JSON, and without failing the list or the
//! watch that it came in. kube's `DeserializeGuard` does the latter, but builds every object three times.

use std::{borrow::Cow, fmt};

use kube::{Resource, api::ObjectMeta};
use serde::{
    Deserialize, Deserializer,
    de::{DeserializeOwned, DeserializeSeed, Error, IgnoredAny, MapAccess, Visitor},
};
use serde_json::{Map, Value};

/// Of an object that is no valid `K`, only the metadata are kept: the cause may quote a secret.
#[derive(Clone, Debug)]
pub struct Stripped<K>(pub Result<K, Box<ObjectMeta>>);

impl<'de, K: DeserializeOwned> Deserialize<'de> for Stripped<K> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let object = Without(&["metadata", "managedFields"]).deserialize(from)?;
        match K::deserialize(&object) {
            Ok(valid) => Ok(Self(Ok(valid))),
            Err(_) => Ok(Self(Err(
                Box::deserialize(&object["metadata"]).map_err(D::Error::custom)?
            ))),
        }
    }
}

/// Reads a JSON object, except for the field at this path.
struct Without(&'static [&'static str]);

impl<'de> DeserializeSeed<'de> for Without {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, from: D) -> Result<Value, D::Error> {
        from.deserialize_map(self)
    }
}

impl<'de> Visitor<'de> for Without {
    type Value = Value;

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<Value, A::Error> {
        let mut kept = Map::new();
        while let Some(name) = fields.next_key::<String>()? {
            let value = match self.0 {
                [unwanted] if name == *unwanted => {
                    fields.next_value::<IgnoredAny>()?;
                    continue;
                }
                [parent, rest @ ..] if name == *parent => fields.next_value_seed(Self(rest))?,
                _ => fields.next_value()?,
            };
            kept.insert(name, value);
        }
        Ok(kept.into())
    }
}

impl<K: Resource> Resource for Stripped<K> {
    type DynamicType = K::DynamicType;
    type Scope = K::Scope;

    fn kind(of: &K::DynamicType) -> Cow<'_, str> {
        K::kind(of)
    }

    fn group(of: &K::DynamicType) -> Cow<'_, str> {
        K::group(of)
    }

    fn version(of: &K::DynamicType) -> Cow<'_, str> {
        K::version(of)
    }

    fn plural(of: &K::DynamicType) -> Cow<'_, str> {
        K::plural(of)
    }

    fn meta(&self) -> &ObjectMeta {
        self.0.as_ref().map_or_else(AsRef::as_ref, K::meta)
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        self.0.as_mut().map_or_else(AsMut::as_mut, K::meta_mut)
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::Pod;
    use kube::ResourceExt;
    use serde_json::json;

    use super::Stripped;

    #[test]
    fn only_managed_fields_are_dropped_and_a_malformed_object_keeps_its_name() {
        let metadata = json!({"name": "good", "labels": {"managedFields": "stays"}});
        let whole = json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": {"containers": []}});
        let mut good = whole.clone();
        good["metadata"]["managedFields"] = json!([{"manager": "kubectl"}]);
        let list = json!([{"metadata": {"name": "bad"}, "spec": {"containers": 1}}, good]).to_string();

        let [bad, good]: [Stripped<Pod>; 2] = serde_json::from_str(&list).unwrap();
        assert_eq!((bad.name_any().as_str(), bad.0.is_err()), ("bad", true));
        assert_eq!(json!(good.0.unwrap()), whole);
    }
}
