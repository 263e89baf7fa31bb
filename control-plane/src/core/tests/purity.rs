use std::{fs, path::Path};

const FORBIDDEN: [&str; 9] = [
    "tokio",
    "tonic::",
    "clock::",
    "runtime::",
    "Instant",
    "SystemTime",
    "rand::",
    "std::fs",
    "thread::",
];

/// Returns how many files it has checked.
fn check_folder(folder: &Path) -> usize {
    let mut files = 0;
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_file() {
            let text = fs::read_to_string(&path).unwrap();
            for line in text.lines().filter(|line| !line.trim_start().starts_with("//")) {
                assert!(
                    !FORBIDDEN.iter().any(|word| line.contains(word)),
                    "{}: {line}",
                    path.display()
                );
            }
            files += 1;
        } else if !path.ends_with("tests") {
            files += check_folder(&path);
        }
    }
    files
}

#[test]
fn the_core_uses_no_runtime_clock_or_random_numbers() {
    for folder in ["src/core", "src/traffic"] {
        assert!(check_folder(&Path::new(env!("CARGO_MANIFEST_DIR")).join(folder)) > 0);
    }
}
