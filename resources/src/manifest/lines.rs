//! Finds the line number of a field. This parses the text a second time, so it is done only when there is something to
//! report.

use std::{cell::OnceCell, fmt};

use serde::{
    Deserialize, Deserializer,
    de::{MapAccess, SeqAccess, Visitor},
};
use serde_saphyr::Spanned;

/// A YAML tree with the line number of each key and item. A value that comes from an alias has the line of its anchor.
pub enum LineIndex {
    Fields(Vec<(String, u64, LineIndex)>),
    Items(Vec<(u64, LineIndex)>),
    /// With the index of the YAML inside it once that has been asked for, if the text is a block.
    Text(String, OnceCell<Option<Box<LineIndex>>>),
    Null,
    Other,
}

impl LineIndex {
    /// Indexes a text. The items of the result are the documents that [`crate::yaml::documents`] returns.
    pub fn of(text: &str) -> Self {
        let documents: Vec<Spanned<Self>> = crate::yaml::read(text).unwrap_or_default();
        let documents = documents.into_iter().filter(|it| !matches!(it.value, Self::Null));
        Self::Items(documents.map(|it| (it.defined.line(), it.value)).collect())
    }

    /// The line of the field at a path such as `[0].spec.hosts[1]`, or else of its nearest ancestor that exists.
    pub fn line(&self, source: &str, path: &str) -> Option<u64> {
        let path = path.strip_prefix('.').unwrap_or(path);
        let (line, child, rest) = match self {
            Self::Items(items) => {
                let (index, rest) = path.strip_prefix('[')?.split_once(']')?;
                items
                    .get(index.parse::<usize>().ok()?)
                    .map(|(line, item)| (*line, item, rest))?
            }
            // A key may itself have dots in it.
            Self::Fields(fields) => (fields.iter())
                .filter_map(|(key, line, child)| Some((*line, child, path.strip_prefix(key.as_str())?)))
                .filter(|(.., rest)| rest.is_empty() || rest.starts_with(['.', '[']))
                .min_by_key(|(.., rest)| rest.len())?,
            _ => return None,
        };
        let inner = match child {
            // YAML inside a block of text, which starts on the next line.
            Self::Text(text, index) if !rest.is_empty() => index
                .get_or_init(|| starts_block(source, line).then(|| Self::of(text).into()))
                .as_ref()
                .and_then(|index| index.line(text, &format!("[0]{rest}")))
                .map(|inner| line + inner),
            _ => child.line(source, rest),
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

impl<'de> Deserialize<'de> for LineIndex {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(LineIndexVisitor)
    }
}

struct LineIndexVisitor;

impl<'de> Visitor<'de> for LineIndexVisitor {
    type Value = LineIndex;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any YAML")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<LineIndex, A::Error> {
        let mut fields = Vec::new();
        while let Some((key, child)) = map.next_entry::<Spanned<String>, LineIndex>()? {
            fields.push((key.value, key.defined.line(), child));
        }
        Ok(LineIndex::Fields(fields))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut sequence: A) -> Result<LineIndex, A::Error> {
        let mut items = Vec::new();
        while let Some(item) = sequence.next_element::<Spanned<LineIndex>>()? {
            items.push((item.defined.line(), item.value));
        }
        Ok(LineIndex::Items(items))
    }

    fn visit_str<E>(self, text: &str) -> Result<LineIndex, E> {
        Ok(LineIndex::Text(text.to_owned(), OnceCell::new()))
    }

    fn visit_unit<E>(self) -> Result<LineIndex, E> {
        Ok(LineIndex::Null)
    }

    fn visit_bool<E>(self, _: bool) -> Result<LineIndex, E> {
        Ok(LineIndex::Other)
    }

    fn visit_i64<E>(self, _: i64) -> Result<LineIndex, E> {
        Ok(LineIndex::Other)
    }

    fn visit_u64<E>(self, _: u64) -> Result<LineIndex, E> {
        Ok(LineIndex::Other)
    }

    fn visit_f64<E>(self, _: f64) -> Result<LineIndex, E> {
        Ok(LineIndex::Other)
    }
}
