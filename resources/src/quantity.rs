//! Kubernetes quantities, such as `500m`, `1.5Gi` and `1e3`.

use std::{fmt, iter::Sum, str::FromStr};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};
use serde_json::Value;

const BINARY: [&str; 6] = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];
const DECIMAL: [&str; 6] = ["k", "M", "G", "T", "P", "E"];

/// An amount that is not negative, kept in thousandths and rounded up, as the scheduler does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Quantity {
    millis: u128,
}

/// Whether a container's or a group's resource is a GPU, or a slice of one.
pub fn is_gpu(resource: &str) -> bool {
    let name = resource.to_ascii_lowercase();
    name.ends_with("gpu") || name.starts_with("nvidia.com/mig-") || name.starts_with("claims/gpu.")
}

impl Quantity {
    pub fn from_millis(millis: u64) -> Self {
        Self { millis: millis.into() }
    }

    pub fn millis(self) -> u64 {
        self.millis.try_into().unwrap_or(u64::MAX)
    }

    pub fn is_zero(self) -> bool {
        self.millis == 0
    }

    pub fn rounded_up(self) -> u128 {
        self.millis.div_ceil(1000)
    }

    pub fn as_f64(self) -> f64 {
        self.millis as f64 / 1000.0
    }

    pub fn times(self, count: u64) -> Self {
        Self {
            millis: self.millis.saturating_mul(count.into()),
        }
    }
}

impl Sum for Quantity {
    fn sum<I: Iterator<Item = Self>>(items: I) -> Self {
        Self {
            millis: items.fold(0, |total: u128, item| total.saturating_add(item.millis)),
        }
    }
}

fn parse_millis(text: &str) -> Option<u128> {
    let text = text.strip_prefix('+').unwrap_or(text);
    let (number, suffix) = text.split_at(
        text.find(|c: char| !c.is_ascii_digit() && c != '.')
            .unwrap_or(text.len()),
    );
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
    let rank = |suffixes: [&str; 6]| {
        (1..)
            .zip(suffixes)
            .find(|(_, known)| *known == suffix)
            .map(|(rank, _)| rank)
    };
    let (factor, exponent) = match (suffix, rank(BINARY), rank(DECIMAL)) {
        (_, Some(rank), _) => (1u128 << (10 * rank), 0),
        (_, _, Some(rank)) => (1, 3 * rank),
        ("", ..) => (1, 0),
        ("m", ..) => (1, -3),
        ("u", ..) => (1, -6),
        ("n", ..) => (1, -9),
        _ => (1, suffix.strip_prefix(['e', 'E'])?.parse::<i8>().ok()?.into()),
    };
    let exponent: i32 = exponent + 3 - i32::from(i8::try_from(fraction.len()).ok()?);
    let amount = digits.checked_mul(factor)?;
    let scale = 10u128.checked_pow(exponent.unsigned_abs())?;
    if exponent < 0 {
        Some(amount.div_ceil(scale))
    } else {
        amount.checked_mul(scale)
    }
}

impl FromStr for Quantity {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let millis = parse_millis(text).ok_or_else(|| format!("{text:?} is not a quantity such as 2, 500m or 1Gi"))?;
        Ok(Self { millis })
    }
}

/// Writes the shortest exact form.
impl fmt::Display for Quantity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.millis.is_multiple_of(1000) {
            return write!(f, "{}m", self.millis);
        }
        let units = self.millis / 1000;
        let scaled = |base: u128, suffixes: [&'static str; 6]| {
            let exact = (1..)
                .zip(suffixes)
                .filter(move |(rank, _)| units > 0 && units.is_multiple_of(base.pow(*rank)));
            exact.map(move |(rank, suffix)| (units / base.pow(rank), suffix))
        };
        let (amount, suffix) = scaled(1024, BINARY)
            .chain(scaled(1000, DECIMAL))
            .min()
            .unwrap_or((units, ""));
        write!(f, "{amount}{suffix}")
    }
}

impl Serialize for Quantity {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Quantity {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match Value::deserialize(deserializer)? {
            Value::String(text) => text.parse(),
            other => other.to_string().parse(),
        }
        .map_err(D::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::Quantity;

    #[test]
    fn every_spelling_gives_the_same_amount_as_in_kubernetes() {
        let cases = [
            ("0", "0"),
            ("0.5", "500m"),
            (".25", "250m"),
            ("+2.", "2"),
            ("1.5Gi", "1536Mi"),
            ("1073741824", "1Gi"),
            ("129e6", "129M"),
            ("2E", "2E"),
            ("1E-2", "10m"),
            ("100u", "1m"),
        ];
        for (written, shortest) in cases {
            assert_eq!(written.parse::<Quantity>().unwrap().to_string(), shortest, "{written}");
        }
        for bad in ["", ".", "Gi", "-1", "1GB", "1.2.3", "1 Gi", "1e", "9e99"] {
            assert!(bad.parse::<Quantity>().is_err(), "{bad}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn what_is_printed_reads_back(text in "[0-9]{0,22}\\.?[0-9]{0,22}([numkMGTPE]|[KMGTPE]i|e-?[0-9]{1,3})?") {
            if let Ok(quantity) = text.parse::<Quantity>() {
                prop_assert_eq!(quantity.to_string().parse(), Ok(quantity));
            }
        }
    }
}
