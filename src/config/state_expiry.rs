//! A job's `state_expiry`, which is one expiry for all the keys that it writes, or one for each prefix.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::values::{Period, impl_config_value, parse_scalar};

/// How long state is kept after a write: a duration, or "never" for no expiry.
#[derive(Clone, Copy, Debug)]
pub(crate) struct KeyExpiry(pub Option<Period>);

impl_config_value!(KeyExpiry, "string");

impl FromStr for KeyExpiry {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.trim().eq_ignore_ascii_case("never") {
            return Ok(Self(None));
        }
        let period: Period = text.parse()?;
        if period.as_millis() == 0 {
            return Err("must be at least 1ms; write \"never\" to keep state for good".to_owned());
        }
        Ok(Self(Some(period)))
    }
}

impl fmt::Display for KeyExpiry {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Some(period) => period.fmt(formatter),
            None => formatter.write_str("never"),
        }
    }
}

/// The expiries by the prefix of a key. An expiry for all keys is stored under the empty prefix.
#[derive(Clone, Debug)]
pub(crate) struct StateExpiry(BTreeMap<String, KeyExpiry>);

impl StateExpiry {
    /// The expiry for the longest prefix of `key`. Of the prefixes that match, the longest sorts last.
    pub fn for_key(&self, key: &str) -> Option<Duration> {
        let (_, expiry) = self.0.iter().rfind(|(prefix, _)| key.starts_with(*prefix))?;
        expiry.0.map(|period| *period)
    }

    pub(super) fn prefixes(&self) -> impl Iterator<Item = &String> {
        self.0.keys().filter(|prefix| !prefix.is_empty())
    }
}

impl<'de> Deserialize<'de> for StateExpiry {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let value = config::Value::deserialize(deserializer)?;
        let table = value.clone().into_table().unwrap_or_else(|_| [(String::new(), value)].into());
        let expiries =
            table.into_iter().map(|(prefix, expiry)| Ok((prefix, parse_scalar(expiry)?)));
        expiries.collect::<Result<_, _>>().map(Self)
    }
}

impl Serialize for StateExpiry {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0.get("") {
            Some(only) if self.0.len() == 1 => only.serialize(serializer),
            _ => self.0.serialize(serializer),
        }
    }
}

impl JsonSchema for StateExpiry {
    fn schema_name() -> Cow<'static, str> {
        "StateExpiry".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        let by_prefix = generator.subschema_for::<BTreeMap<String, KeyExpiry>>();
        json_schema!({ "anyOf": [generator.subschema_for::<KeyExpiry>(), by_prefix] })
    }
}

#[cfg(test)]
mod tests {
    use crate::config::Config;

    fn config(expiry: &str) -> Config {
        let job = "queue = 'q', write = ['account:${payload.a}', 'session:${payload.s}']";
        Config::from_toml(&format!("jobs.j = {{ {job}, state_expiry = {expiry} }}")).unwrap()
    }

    fn seconds(config: &Config, key: &str) -> Option<u64> {
        config.jobs["j"].state_expiry.as_ref()?.for_key(key).map(|expiry| expiry.as_secs())
    }

    #[test]
    fn the_longest_prefix_of_a_key_gives_its_expiry() {
        let config = config("{ '' = '1m', 'account:' = 'never', 'account:Guest.' = '5s' }");
        let keys = ["session:1", "account:1", "account:Guest.1", "account:guest.1"];
        assert_eq!(keys.map(|key| seconds(&config, key)), [Some(60), None, Some(5), None]);
        assert_eq!(config.warnings(), [""; 0]);
    }

    #[test]
    fn a_prefix_of_no_key_is_warned_of() {
        let warnings = config("{ 'sesion:' = '1m' }").warnings();
        assert!(matches!(&warnings[..], [only] if only.contains("\"sesion:\"")), "{warnings:?}");
    }

    #[test]
    fn a_reload_goes_from_one_expiry_to_a_table_and_back() {
        let (one, table) = (config("'1m'"), config("{ 'session:' = '5s' }"));
        let there = one.reloaded(&table);
        let back = there.config.reloaded(&one);
        assert_eq!([there.applied, back.applied], [["jobs.j.state_expiry"]; 2]);
        assert_eq!(seconds(&there.config, "account:1"), None);
        assert_eq!(seconds(&back.config, "account:1"), Some(60));
    }
}
