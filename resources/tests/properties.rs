//! Seeded properties of reading and writing manifests.

use proptest::{prelude::*, sample::Index, test_runner::RngSeed};
use rayfleet_resources::{
    fleet::{self, FleetService},
    manifest::{self, Source},
    ray::ServeConfig,
    yaml,
};
use serde_json::{Value, json};

const EXAMPLE: &str = include_str!("../../examples/word-count.yaml");

fn read(text: &str) -> Result<FleetService, manifest::Invalid> {
    Ok(manifest::read(&[Source { name: "app.yaml", text }], "default")?
        .services
        .remove(0)
        .service)
}

/// Arbitrary strings, including many that YAML would parse as another type.
fn text() -> impl Strategy<Value = String> {
    let traps =
        "(yes|No|on|y|null|~|true|0755|0o7|0x1F|1e3|1_000|1:30|\\.inf|\\.5|2026-01-01|<<|=|---|- a|a: b|# c|\\*a|)";
    prop_oneof![
        traps,
        "[ \t\r\na-c#:'\"\\\\-]{0,12}",
        "(  ?[a-z]{1,8}\n?\n?){0,30}",
        "\\PC{0,100}",
        "(?s).{0,8}"
    ]
}

fn value() -> impl Strategy<Value = Value> {
    let floats = proptest::num::f64::NORMAL
        .prop_map(|float| json!(float as f32 as f64))
        .prop_filter("finite", Value::is_number);
    let leaf = prop_oneof![
        any::<bool>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        floats,
        text().prop_map(Value::from)
    ];
    leaf.prop_recursive(3, 12, 4, |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from),
            prop::collection::btree_map(text(), inner, 0..4).prop_map(|fields| json!(fields)),
        ]
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn what_is_written_reads_back(value in value()) {
        let document = json!({"field": value});
        let written = yaml::write(&document).unwrap();
        prop_assert_eq!(yaml::documents(&written), Ok(vec![document]), "{}", written);
    }

    #[test]
    fn a_printed_service_is_the_same_service(file in text(), note in text(), standbys in 0..9u16, hold in 0..100_000u64) {
        let mut service = read(EXAMPLE).unwrap();
        service.spec.config_maps[0].data.insert("file".to_owned(), file);
        service.annotations.insert("note".to_owned(), note);
        service.spec.placement.standby.count = standbys;
        service.spec.traffic.hold = std::time::Duration::from_millis(hold).into();
        let metadata = json!({"name": service.key.name, "annotations": service.annotations, "resourceVersion": "7"});
        let printed = json!({"apiVersion": fleet::API_VERSION, "kind": fleet::KIND, "metadata": metadata, "spec": service.spec});
        prop_assert_eq!(read(&yaml::write(&printed).unwrap()).unwrap(), service.clone());
        prop_assert_eq!(read(&printed.to_string()).unwrap(), service);
    }

    #[test]
    fn a_serve_config_keeps_what_is_not_known(value in value()) {
        let config = json!({"later": value, "applications": [{"import_path": "a:b", "args": value}]});
        let mut sent = ServeConfig::parse(&yaml::write(&config).unwrap()).unwrap().scaled_to_percent(50).json().clone();
        prop_assert_eq!(sent.as_object_mut().unwrap().remove("target_capacity"), Some(json!(50.0)));
        prop_assert_eq!(sent, config);
    }

    #[test]
    fn a_damaged_file_is_read_or_refused_with_a_location(at: Index, cut in 0..30usize, patch in text()) {
        let start = at.index(EXAMPLE.len());
        let text = format!("{}{patch}{}", &EXAMPLE[..start], &EXAMPLE[EXAMPLE.len().min(start + cut)..]);
        for error in read(&text).err().into_iter().flat_map(|invalid| invalid.0) {
            prop_assert!(error.file == "app.yaml" && !error.cause.is_empty(), "{error}");
            prop_assert!(error.field.is_empty() || error.line.is_some(), "{error}");
        }
    }
}
