//! The types of config values that are written for people: durations, sizes, rates, and short lists.

use std::borrow::Cow;
use std::fmt::{self, Display};
use std::ops::Deref;
use std::str::FromStr;
use std::time::Duration;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, Serialize, de};
use smart_default::SmartDefault;

use crate::job::Template;

/// Implements `Deserialize`, `Serialize` and `JsonSchema` for a type through its `FromStr` and
/// `Display`. `$types` are the JSON types that the schema allows for it.
macro_rules! impl_config_value {
    ($name:ident, $types:tt) => {
        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
            }
        }

        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl schemars::JsonSchema for $name {
            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($name).into()
            }

            fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
                schemars::json_schema!({ "type": $types })
            }
        }
    };
}
pub(super) use impl_config_value;

impl_config_value!(Template, "string");
impl_config_value!(Period, "string");
impl_config_value!(Size, ["string", "integer"]);
impl_config_value!(Rate, "string");

/// A duration of at most ten years, so that no sum of times can overflow.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Period(pub Duration);

impl Period {
    const MAX: Self = Self::seconds(10 * 366 * 24 * 3600);

    pub const fn seconds(seconds: u64) -> Self {
        Self(Duration::from_secs(seconds))
    }
}

impl Deref for Period {
    type Target = Duration;

    fn deref(&self) -> &Duration {
        &self.0
    }
}

impl FromStr for Period {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // To the parser a capital M is a month, which nobody means.
        let lowered = text.trim().to_lowercase();
        let (mut rest, mut total) = (lowered.as_str(), Duration::ZERO);
        // Each term is parsed by itself, as the parser panics on a sum of exactly 2^64 seconds.
        loop {
            let unit = rest.find(char::is_alphabetic).unwrap_or(rest.len());
            let end =
                rest[unit..].find(|c: char| c.is_ascii_digit()).map_or(rest.len(), |at| unit + at);
            let term = humantime::parse_duration(&rest[..end]).map_err(|_| {
                format!(
                    "{text:?} is not a duration; give it a unit, as in \"250ms\", \"30s\" or \"1h 30m\""
                )
            })?;
            (rest, total) = (&rest[end..], total.saturating_add(term));
            if total > *Self::MAX {
                return Err(format!("{text:?} is longer than ten years"));
            }
            if rest.is_empty() {
                return Ok(Self(total));
            }
        }
    }
}

impl Display for Period {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_duration(self.0).fmt(formatter)
    }
}

/// A number of bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Size(pub usize);

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let bytes =
            text.trim().parse().ok().and_then(|bytesize::ByteSize(bytes)| bytes.try_into().ok());
        bytes.map(Self).ok_or_else(|| {
            format!("{text:?} is not a size; write one like \"512KiB\" or \"64MiB\"")
        })
    }
}

impl Display for Size {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let whole = [(30, "GiB"), (20, "MiB"), (10, "KiB")]
            .into_iter()
            .find(|(bits, _)| self.0 != 0 && self.0.trailing_zeros() >= *bits);
        let (bits, unit) = whole.unwrap_or((0, "B"));
        write!(formatter, "{}{unit}", self.0 >> bits)
    }
}

/// How many jobs may start in a period, as in `"10/s"`, `"600/m"` or `"5/10s"`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rate {
    starts: u32,
    period: Period,
}

impl Rate {
    /// The time between two starts at a steady pace.
    pub fn interval(self) -> Duration {
        *self.period / self.starts
    }

    /// How many jobs may start together after a pause: a second's worth, and never more than a
    /// period's.
    pub fn burst(self) -> u32 {
        ((f64::from(self.starts) / self.period.as_secs_f64()) as u32).clamp(1, self.starts)
    }
}

impl FromStr for Rate {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let read = || {
            let (starts, period) = text.split_once('/')?;
            let period = period.trim();
            let count = if period.starts_with(char::is_alphabetic) { "1" } else { "" };
            let period = format!("{count}{period}").parse().ok()?;
            let rate =
                Self { starts: starts.trim().parse().ok().filter(|&starts| starts > 0)?, period };
            (rate.interval() >= Duration::from_micros(1)).then_some(rate)
        };
        read().ok_or_else(|| {
            format!(
                "{text:?} is not a rate of up to 1000000/s; write one like \"10/s\" or \"600/m\""
            )
        })
    }
}

impl Display for Rate {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}/{}", self.starts, self.period)
    }
}

/// A list, whose brackets may be left off when it has one element.
#[derive(Clone, Debug, SmartDefault, Serialize)]
#[serde(transparent)]
pub(crate) struct OneOrMany<T>(Vec<T>);

impl<T: FromStr> OneOrMany<T> {
    /// Parses a key's default. A test shows that each default is valid.
    pub(super) fn of_default(text: &'static str) -> Self {
        Self(text.parse().into_iter().collect())
    }
}

impl<T> Deref for OneOrMany<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<'de, T: FromStr<Err: Display>> Deserialize<'de> for OneOrMany<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let value = config::Value::deserialize(deserializer)?;
        let elements = value.clone().into_array().unwrap_or_else(|_| vec![value]);
        elements.into_iter().map(parse_scalar).collect::<Result<_, _>>().map(Self)
    }
}

/// Parses the text of a scalar. Any other value is refused, with an error that does not show the value.
pub(super) fn parse_scalar<T: FromStr<Err: Display>, E: de::Error>(
    value: config::Value,
) -> Result<T, E> {
    value.into_string().map_err(|_| E::custom("must be a string"))?.parse().map_err(E::custom)
}

impl<T: JsonSchema> JsonSchema for OneOrMany<T> {
    fn schema_name() -> Cow<'static, str> {
        format!("{}List", T::schema_name()).into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        json_schema!({ "anyOf": [generator.subschema_for::<T>(), generator.subschema_for::<Vec<T>>()] })
    }
}
