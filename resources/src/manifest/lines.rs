//! Finds the line of a field. The text is read a second time for this, and only once something is wrong with it.

use std::fmt;

use serde::{
    Deserialize, Deserializer,
    de::{MapAccess, SeqAccess, Visitor},
};
use serde_saphyr::Spanned;

/// Each part has the line of its key, or of its item. A part that comes from an alias has that of the anchor.
pub enum Outline {
    Fields(Vec<(String, u64, Outline)>),
    Items(Vec<(u64, Outline)>),
    Text(String),
    Nothing,
    Other,
}

impl Outline {
    /// The documents that [`crate::yaml::documents`] gives, as items.
    pub fn of(text: &str) -> Self {
        let documents: Vec<Spanned<Self>> = crate::yaml::read(text).unwrap_or_default();
        let documents = documents.into_iter().filter(|it| !matches!(it.value, Self::Nothing));
        Self::Items(documents.map(|it| (it.defined.line(), it.value)).collect())
    }

    /// Of the field at a path such as `[0].spec.hosts[1]`, or else of the nearest that holds it.
    pub fn line(&self, source: &str, path: &str) -> Option<u64> {
        let path = path.strip_prefix('.').unwrap_or(path);
        let (line, part, rest) = match self {
            Self::Items(items) => {
                let (index, rest) = path.strip_prefix('[')?.split_once(']')?;
                items.get(index.parse::<usize>().ok()?).map(|(line, item)| (*line, item, rest))?
            }
            // A key may itself have dots in it.
            Self::Fields(fields) => (fields.iter())
                .filter_map(|(key, line, part)| Some((*line, part, path.strip_prefix(key.as_str())?)))
                .filter(|(.., rest)| rest.is_empty() || rest.starts_with(['.', '[']))
                .min_by_key(|(.., rest)| rest.len())?,
            _ => return None,
        };
        let inner = match part {
            // YAML inside a block of text, which starts on the next line.
            Self::Text(text) if !rest.is_empty() && starts_block(source, line) => {
                Self::of(text).line(text, &format!("[0]{rest}")).map(|inner| line + inner)
            }
            _ => part.line(source, rest),
        };
        inner.or(Some(line)).filter(|line| *line > 0)
    }
}

fn starts_block(source: &str, line: u64) -> bool {
    (1..)
        .zip(source.lines())
        .find(|(number, _)| *number == line)
        .and_then(|(_, text)| text.split_once(':'))
        .is_some_and(|(_, value)| value.trim_start().starts_with('|'))
}

impl<'de> Deserialize<'de> for Outline {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Outliner)
    }
}

struct Outliner;

impl<'de> Visitor<'de> for Outliner {
    type Value = Outline;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any YAML")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Outline, A::Error> {
        let mut fields = Vec::new();
        while let Some((key, part)) = map.next_entry::<Spanned<String>, Outline>()? {
            fields.push((key.value, key.defined.line(), part));
        }
        Ok(Outline::Fields(fields))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut sequence: A) -> Result<Outline, A::Error> {
        let mut items = Vec::new();
        while let Some(item) = sequence.next_element::<Spanned<Outline>>()? {
            items.push((item.defined.line(), item.value));
        }
        Ok(Outline::Items(items))
    }

    fn visit_str<E>(self, text: &str) -> Result<Outline, E> {
        Ok(Outline::Text(text.to_owned()))
    }

    fn visit_unit<E>(self) -> Result<Outline, E> {
        Ok(Outline::Nothing)
    }

    fn visit_bool<E>(self, _: bool) -> Result<Outline, E> {
        Ok(Outline::Other)
    }

    fn visit_i64<E>(self, _: i64) -> Result<Outline, E> {
        Ok(Outline::Other)
    }

    fn visit_u64<E>(self, _: u64) -> Result<Outline, E> {
        Ok(Outline::Other)
    }

    fn visit_f64<E>(self, _: f64) -> Result<Outline, E> {
        Ok(Outline::Other)
    }
}
