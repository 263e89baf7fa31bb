//! A length of time in a manifest, such as `500ms`, `30s` or `1h30m`.

use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};
use serde_json::Value;

const LONGEST: Duration = Duration::from_secs(30 * 24 * 3600);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Period(Duration);

impl Period {
    pub const fn seconds(seconds: u64) -> Self {
        Self(Duration::from_secs(seconds))
    }

    pub fn duration(self) -> Duration {
        self.0
    }

    pub fn millis(self) -> u32 {
        self.0.as_millis().try_into().unwrap_or(u32::MAX)
    }
}

impl Serialize for Period {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&humantime::format_duration(self.0).to_string().replace(' ', ""))
    }
}

impl<'de> Deserialize<'de> for Period {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let value = Value::deserialize(deserializer)?;
        match value.as_str().and_then(|text| humantime::parse_duration(text).ok()) {
            Some(duration) if duration <= LONGEST => Ok(Self(duration)),
            Some(_) => Err(D::Error::custom(format_args!("{value} is longer than 30 days"))),
            None => Err(D::Error::custom(format_args!("{value} is not a duration with a unit, such as 30s or 5m"))),
        }
    }
}
