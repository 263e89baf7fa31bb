//! Errors in a manifest, with their locations.

use std::fmt;

/// The most errors that are reported, so that a file of garbage does not bury the first one.
pub(super) const MAX_REPORTED: usize = 20;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ManifestError {
    pub file: String,
    pub line: Option<u64>,
    /// The kind and name of the object, such as `RayService ml/chat`.
    pub object: String,
    pub field: String,
    pub cause: String,
}

/// Writes `FILE:LINE: OBJECT: FIELD: CAUSE`, without the parts that are not known.
impl fmt::Display for ManifestError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let place = self
            .line
            .map_or_else(|| self.file.clone(), |line| format!("{}:{line}", self.file));
        let parts: Vec<&str> = [&place, &self.object, &self.field, &self.cause]
            .map(String::as_str)
            .into();
        let text = parts
            .into_iter()
            .filter(|part| !part.is_empty())
            .collect::<Vec<_>>()
            .join(": ");
        f.write_str(&text.replace(char::is_control, " "))
    }
}

/// The errors of an input, which are displayed one on each line.
#[derive(Debug, thiserror::Error)]
#[error("{}", .0.iter().map(ManifestError::to_string).collect::<Vec<_>>().join("\n"))]
pub struct Invalid(pub Vec<ManifestError>);

/// The known name of which `written` is probably a typo or another spelling. `None` if no name is close.
pub(crate) fn closest_match<'a>(written: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    const LONGEST_NAME: usize = 64;
    let normalize = |name: &str| name.to_lowercase().replace(['_', '-'], "");
    let written = normalize(written);
    if written.len() > LONGEST_NAME {
        return None;
    }
    let max_distance = if written.len() < 8 { 1 } else { 2 };
    let distances = known
        .into_iter()
        .map(|name| (strsim::osa_distance(&written, &normalize(name)), name));
    distances
        .min()
        .filter(|(distance, _)| *distance <= max_distance)
        .map(|(_, name)| name)
}

/// Adds the likely fix to one of serde's messages.
pub(super) fn with_suggestion(cause: &str) -> String {
    let mut quoted = cause.split('`').skip(1).step_by(2);
    let is_choice = cause.starts_with("unknown field") || cause.starts_with("unknown variant");
    let written = quoted.next().unwrap_or_default();
    let closest = if is_choice {
        closest_match(written, quoted)
    } else {
        None
    };
    match closest {
        Some(suggestion) => {
            format!(
                "{}; did you mean {suggestion}?",
                cause.split(", expected").next().unwrap_or(cause)
            )
        }
        None if cause.ends_with("expected a string") && !written.is_empty() => format!("{cause}; put it in quotes"),
        None => cause.to_owned(),
    }
}
