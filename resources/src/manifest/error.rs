//! What is wrong with an input, and where.

use std::fmt;

/// So that a file of garbage does not bury the first mistake.
pub(super) const MAX_REPORTED: usize = 20;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ManifestError {
    pub file: String,
    pub line: Option<u64>,
    /// Such as `RayService ml/chat`.
    pub object: String,
    pub field: String,
    pub cause: String,
}

/// `FILE:LINE: OBJECT: FIELD: CAUSE`, without the parts that are not known.
impl fmt::Display for ManifestError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let place = self.line.map_or_else(|| self.file.clone(), |line| format!("{}:{line}", self.file));
        let parts: Vec<&str> = [&place, &self.object, &self.field, &self.cause].map(String::as_str).into();
        let text = parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(": ");
        f.write_str(&text.replace(char::is_control, " "))
    }
}

/// One line for each mistake.
#[derive(Debug, thiserror::Error)]
#[error("{}", .0.iter().map(ManifestError::to_string).collect::<Vec<_>>().join("\n"))]
pub struct Invalid(pub Vec<ManifestError>);

/// The known name that a slip of the finger, or another style of writing it, would turn into `written`.
pub(crate) fn nearest<'a>(written: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    const LONGEST_NAME: usize = 64;
    let plain = |name: &str| name.to_lowercase().replace(['_', '-'], "");
    let written = Some(plain(written)).filter(|it| it.len() <= LONGEST_NAME)?;
    let allowed = if written.len() < 8 { 1 } else { 2 };
    let distances = known.into_iter().map(|name| (strsim::osa_distance(&written, &plain(name)), name));
    distances.min().filter(|(distance, _)| *distance <= allowed).map(|(_, name)| name)
}

/// Adds the likely fix to one of serde's messages.
pub(super) fn with_fix(cause: &str) -> String {
    let mut quoted = cause.split('`').skip(1).step_by(2);
    let is_choice = cause.starts_with("unknown field") || cause.starts_with("unknown variant");
    let written = quoted.next().unwrap_or_default();
    match nearest(written, quoted).filter(|_| is_choice) {
        Some(meant) => format!("{}; did you mean {meant}?", cause.split(", expected").next().unwrap_or(cause)),
        None if cause.ends_with("expected a string") && !written.is_empty() => format!("{cause}; put it in quotes"),
        None => cause.to_owned(),
    }
}
