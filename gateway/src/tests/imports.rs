//! Keeps the top-level modules free of import cycles, and the pure ones pure.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

/// All the source in a file or folder, without tests and comments.
fn read_source(path: &Path) -> String {
    if path.file_stem().unwrap() == "tests" {
        return String::new();
    }
    if path.is_dir() {
        return fs::read_dir(path)
            .unwrap()
            .map(|entry| read_source(&entry.unwrap().path()))
            .collect();
    }
    let text = fs::read_to_string(path).unwrap();
    text.split_inclusive('\n')
        .filter(|line| !line.trim_start().starts_with("//"))
        .collect()
}

/// The source of each top-level module, by its name.
fn modules() -> BTreeMap<String, String> {
    let entries = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("src")).unwrap();
    let paths = entries.map(|entry| entry.unwrap().path());
    paths
        .map(|path| {
            (
                path.file_stem().unwrap().to_str().unwrap().to_owned(),
                read_source(&path),
            )
        })
        .collect()
}

fn first_word(text: &str) -> &str {
    text.trim_start()
        .split(|char: char| !char.is_alphanumeric() && char != '_')
        .next()
        .unwrap()
}

/// The first segment of every path that starts with `crate::`.
fn imports(source: &str) -> BTreeSet<&str> {
    let mut names = BTreeSet::new();
    for path in source.split("crate::").skip(1) {
        names.insert(first_word(path));
        let mut depth = 0;
        for (position, char) in path.char_indices() {
            depth += i32::from(char == '{') - i32::from(char == '}');
            match (depth, char) {
                (0, _) => break,
                (1, '{' | ',') => names.insert(first_word(&path[position + 1..])),
                _ => continue,
            };
        }
    }
    names.remove("");
    names
}

/// The modules that are in a cycle or import from one.
fn in_cycles(modules: &BTreeMap<String, String>) -> Vec<&str> {
    let mut left: BTreeMap<_, _> = modules
        .iter()
        .map(|(name, source)| (name.as_str(), imports(source)))
        .collect();
    loop {
        let is_leaf = |name: &&str| {
            left[name]
                .iter()
                .all(|import| import == name || !left.contains_key(import))
        };
        let Some(leaf) = left.keys().copied().find(is_leaf) else {
            return left.into_keys().collect();
        };
        left.remove(leaf);
    }
}

#[test]
fn no_top_level_modules_import_each_other_in_a_cycle() {
    let mut modules = modules();
    assert_eq!(in_cycles(&modules), [""; 0]);

    modules
        .get_mut("message")
        .unwrap()
        .push_str("use crate::{metrics::{A, B}, upstream::C};");
    let found = in_cycles(&modules);
    assert!(
        found.contains(&"message") && found.contains(&"upstream") && !found.contains(&"metrics"),
        "{found:?}"
    );
}

#[test]
fn the_balancer_and_the_retry_state_machine_use_no_runtime_and_no_clock() {
    let modules = modules();
    for module in ["balance", "retry"] {
        for word in ["tokio", "async", "Instant", "SystemTime", "rand::rng"] {
            assert!(!modules[module].contains(word), "{module} uses {word}");
        }
    }
}
