//! The objects that a spec turns into.

use std::collections::BTreeSet;

use kube::ResourceExt;
use rayfleet_resources::{names, ray::RayCluster};
use serde_json::{Value, json};

use crate::{
    operator::ray_cluster::{
        FeatureGates, auth, autoscaler, ingress,
        pod::{self, PodSlot},
        pod_writes::without_random_names,
        redis,
        scale::Creation,
        services,
    },
    ray::cluster::ParsedCluster,
    samples::{self, cluster},
};

/// One pod of each group, and all the rest but for the random Secret.
pub fn children(cluster: &RayCluster) -> Vec<Value> {
    let parsed = ParsedCluster::of(cluster).unwrap();
    let pods = parsed.groups().map(|group| {
        let creation = Creation {
            group,
            index: 0,
            early_deaths: 0,
        };
        let slot = PodSlot {
            creation: &creation,
            replica_suffix: "abcde",
            host: group.hosts() - 1,
            head: None,
        };
        pod::build(&parsed, &slot, "cluster.local")
    });
    let mut all: Vec<_> = pods
        .chain(services::all(&parsed))
        .chain(ingress::build(&parsed, None))
        .collect();
    if let Some(permissions) = autoscaler::permissions(&parsed) {
        all.extend(
            permissions
                .account
                .into_iter()
                .chain([permissions.role, permissions.binding]),
        );
    }
    all.extend(redis::is_used(cluster).then(|| redis::cleanup_job(&parsed)));
    all
}

fn read(name: &str, text: &str) -> RayCluster {
    let input = samples::parse(text);
    let mut cluster: RayCluster = samples::object(name, input["spec"].clone());
    cluster.metadata.annotations = serde_json::from_value(input["metadata"]["annotations"].clone()).unwrap();
    cluster
}

const INPUTS: [(&str, &str); 3] = [
    ("accelerators", include_str!("inputs/accelerators.yaml")),
    ("autoscaled", include_str!("inputs/autoscaled.yaml")),
    ("exposed_on_redis", include_str!("inputs/exposed_on_redis.yaml")),
];

#[test]
fn each_input_gives_the_objects_in_its_snapshot() {
    let mut for_serve = cluster(&[]);
    for_serve
        .labels_mut()
        .insert("ray.io/originated-from-crd".into(), "RayService".into());
    for (name, cluster) in INPUTS
        .map(|(name, text)| (name, read("chat", text)))
        .into_iter()
        .chain([("serve", for_serve)])
    {
        // A line for each part keeps a snapshot short enough to review.
        let mut text = String::new();
        for mut child in children(&cluster) {
            let owners = child["metadata"].as_object_mut().unwrap().remove("ownerReferences");
            assert_eq!(
                owners.is_some_and(|owners| owners[0]["uid"] == "uid-of-chat"),
                child["kind"] != "Job"
            );
            outline(&child, 0, &mut text);
            text.push('\n');
        }
        insta::assert_snapshot!(name, text);
    }
}

fn outline(value: &Value, depth: usize, text: &mut String) {
    let mut parts: Vec<(String, &Value)> = match value {
        Value::Object(fields) => fields.iter().map(|(name, field)| (format!("{name}:"), field)).collect(),
        Value::Array(items) => items.iter().map(|item| ("-".to_owned(), item)).collect(),
        _ => Vec::new(),
    };
    parts.sort_by(|a, b| a.0.cmp(&b.0));
    for (lead, part) in parts {
        let mut flat = part.clone();
        flat.sort_all_objects();
        let is_short = flat.to_string().len() < 150 || part.is_string();
        *text += &format!(
            "{:depth$}{lead}{}\n",
            "",
            if is_short { format!(" {flat}") } else { String::new() }
        );
        if !is_short {
            outline(part, depth + 2, text);
        }
    }
}

#[test]
fn the_longest_names_give_valid_and_distinct_ones_and_a_longer_one_is_refused() {
    let mut observed = BTreeSet::new();
    // They differ only in what cutting either end would lose.
    for name in [
        format!("a{}", "x".repeat(52)),
        format!("b{}", "x".repeat(52)),
        format!("a{}y", "x".repeat(51)),
    ] {
        for (input, text) in INPUTS {
            let text = text.replace("name: door, ", "").replace("TPU.v5", &"G".repeat(63));
            for child in children(&read(&name, &text)) {
                let (kind, metadata) = (child["kind"].as_str().unwrap(), &child["metadata"]);
                for (key, value) in metadata["labels"].as_object().unwrap() {
                    names::label_value(value.as_str().unwrap()).unwrap_or_else(|cause| panic!("{key}: {cause}"));
                }
                let Some(name) = metadata["name"].as_str() else {
                    names::dns_label(&format!("{}abcde", metadata["generateName"].as_str().unwrap())).unwrap();
                    continue;
                };
                let rule = if matches!(kind, "Service" | "Job") {
                    names::dns_label
                } else {
                    names::dns_subdomain
                };
                rule(name).unwrap();
                assert!(
                    observed.insert((input, kind.to_owned(), name.to_owned())),
                    "{kind} {name} is taken"
                );
            }
        }
    }
    let error = ParsedCluster::of(&read(&"x".repeat(54), INPUTS[0].1))
        .err()
        .unwrap()
        .to_string();
    assert!(
        error.starts_with("metadata.name: ") && error.contains("at most 53"),
        "{error}"
    );
}

#[test]
fn a_token_is_the_default_only_where_ray_may_need_one() {
    let head_env = "headGroupSpec.template.spec.containers.0.env";
    let cases = [
        (&[][..], "token chat", true),
        (&[("rayVersion", "nightly")], "token chat", true),
        (&[("rayVersion", "2.60.1")], "", false),
        (&[("authOptions", "{mode: disabled}")], "disabled", false),
        (&[("authOptions", "{secretName: mine}")], "token mine", false),
        (
            &[(head_env, "[{name: RAY_AUTH_MODE, value: disabled}]")],
            "disabled",
            false,
        ),
    ];
    for (edits, expected, makes_secret) in cases {
        let cluster = cluster(edits);
        let parsed = ParsedCluster::of(&cluster).unwrap();
        let variables = json!(auth::environment(&parsed));
        let parts = [
            &variables[0]["value"],
            &variables[1]["valueFrom"]["secretKeyRef"]["name"],
        ];
        assert_eq!(
            parts
                .iter()
                .filter_map(|part| part.as_str())
                .collect::<Vec<_>>()
                .join(" "),
            expected
        );
        assert_eq!(auth::generated_secret(&parsed).is_some(), makes_secret, "{edits:?}");
    }
}

#[test]
fn a_new_worker_follows_the_running_head_rather_than_the_spec() {
    let (cluster, head_without_token) = (cluster(&[]), samples::pod("head", "ready"));
    let parsed = ParsedCluster::of(&cluster).unwrap();
    let creation = Creation {
        group: &parsed.workers[0],
        index: 0,
        early_deaths: 0,
    };
    let has_token = |head| {
        let slot = PodSlot {
            creation: &creation,
            replica_suffix: "",
            host: 0,
            head,
        };
        pod::build(&parsed, &slot, "local").to_string().contains("RAY_AUTH")
    };
    assert_eq!((has_token(None), has_token(Some(&head_without_token))), (true, false));
}

#[test]
fn a_refusal_reads_the_same_on_every_try() {
    let refusal = |name: &str| without_random_names(&format!("pods \"{name}\" is forbidden: é"), "chat-head-");
    assert_eq!(refusal("chat-head-x7k2p"), "pods \"chat-head-\" is forbidden: é");
    assert_eq!(refusal("chat-head-"), refusal("chat-head-bbbbb"));
}

#[test]
fn feature_gates_are_read_by_name() {
    let gates = "UnhealthyState=false, ".parse::<FeatureGates>().unwrap();
    assert_eq!(
        gates,
        FeatureGates {
            unhealthy_state: false,
            ..FeatureGates::default()
        }
    );
    assert!(
        "Unhealthy=false"
            .parse::<FeatureGates>()
            .unwrap_err()
            .contains("\"Unhealthy\" is not")
    );
    assert!(
        "UnhealthyState"
            .parse::<FeatureGates>()
            .unwrap_err()
            .contains("=true or =false")
    );
}
