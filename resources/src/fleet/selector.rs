//! A Kubernetes label selector. Unlike k8s-openapi's it refuses unknown fields, since a misspelt selector
//! would otherwise match every member.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Problems, names};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Selector {
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub match_labels: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub match_expressions: Vec<Expression>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Expression {
    pub key: String,
    pub operator: Operator,
    #[serde(default)]
    pub values: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Operator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
}

impl Selector {
    pub fn matches(&self, labels: &BTreeMap<String, String>) -> bool {
        self.match_labels.iter().all(|(key, value)| labels.get(key) == Some(value))
            && self.match_expressions.iter().all(|expression| {
                let value = labels.get(&expression.key);
                let listed = value.is_some_and(|value| expression.values.contains(value));
                match expression.operator {
                    Operator::In => listed,
                    Operator::NotIn => !listed,
                    Operator::Exists => value.is_some(),
                    Operator::DoesNotExist => value.is_none(),
                }
            })
    }

    pub(super) fn problems(&self) -> Problems {
        let mut problems = Problems::default();
        names::check_labels(&mut problems, "matchLabels", &self.match_labels);
        for (index, expression) in self.match_expressions.iter().enumerate() {
            problems.check(format!("matchExpressions[{index}].key"), names::label_key(&expression.key));
            problems.require(
                matches!(expression.operator, Operator::In | Operator::NotIn) != expression.values.is_empty(),
                format!("matchExpressions[{index}].values"),
                "In and NotIn need values; Exists and DoesNotExist take none",
            );
        }
        problems
    }
}
