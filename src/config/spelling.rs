//! Text that was left unquoted. A parser reads `007` and `3.10` as numbers, which then come out as
//! "7" and "3.1". So each file is parsed a second time, for its scalars as they are spelled.

use std::error::Error;

use config::{FileFormat, FileStoredFormat, Format, Map, Value, ValueKind};
use serde_json::Value as Spelled;
use toml::de::{DeTable, DeValue};
use yaml_rust2::parser::{Event, MarkedEventReceiver, Parser};
use yaml_rust2::scanner::{Marker, TScalarStyle};
use yaml_rust2::{Yaml, YamlLoader};

/// Keys whose values, or whose tables' values, keep their spelling.
const KEPT: [&str; 3] = ["command", "dir", "type"];
const KEPT_TABLES: [&str; 2] = ["env", "headers"];
/// Keys that name something on a server. A fleet may already use the number's spelling there, and
/// must not be moved to another name unasked.
const REFUSED: [&str; 9] =
    ["namespace", "queue", "formerly", "exchange", "routing_key", "name", "write", "read", "key"];

/// A file format in which unquoted text is never changed.
#[derive(Clone, Debug)]
pub(super) struct AsSpelled(pub FileFormat);

impl FileStoredFormat for AsSpelled {
    fn file_extensions(&self) -> &'static [&'static str] {
        &[]
    }
}

impl Format for AsSpelled {
    fn parse(
        &self,
        origin: Option<&String>,
        text: &str,
    ) -> Result<Map<String, Value>, Box<dyn Error + Send + Sync>> {
        let mut table = self.0.parse(origin, text)?;
        let spelled = if self.0 == FileFormat::Yaml {
            let mut loader = QuotingLoader::default();
            Parser::new_from_str(text).load(&mut loader, false)?;
            loader.0.documents().first().map(from_yaml).unwrap_or_default()
        } else {
            from_toml_table(DeTable::parse(text)?.get_ref(), text)
        };
        respell_table(&mut table, &spelled, "")?;
        Ok(table)
    }
}

fn respell_table(
    table: &mut Map<String, Value>,
    spelled: &Spelled,
    key: &str,
) -> Result<(), String> {
    table.iter_mut().try_for_each(|(name, value)| {
        let key = if key.is_empty() { name.clone() } else { format!("{key}.{name}") };
        let spelled = spelled.get(name).ok_or_else(|| {
            format!("{key}: this name is spelled in another way in the file; put it in quotes")
        })?;
        respell(value, spelled, &key)
    })
}

fn respell(value: &mut Value, spelled: &Spelled, key: &str) -> Result<(), String> {
    let (text, read) = match (&mut value.kind, spelled) {
        (ValueKind::Table(table), _) => return respell_table(table, spelled, key),
        (ValueKind::Array(values), Spelled::Array(spelled)) => {
            let mut pairs = values.iter_mut().zip(spelled);
            return pairs.try_for_each(|(value, spelled)| respell(value, spelled, key));
        }
        (ValueKind::Nil, _) => return Ok(()),
        (kind, Spelled::String(text)) => (text, kind.to_string()),
        _ => return Ok(()),
    };
    let name = key.rsplit('.').next().unwrap_or_default();
    if *text == read {
        Ok(())
    } else if KEPT.contains(&name) || is_in_a_table_of_text(key) {
        value.kind = text.as_str().into();
        Ok(())
    } else if REFUSED.contains(&name) {
        Err(format!("{key}: {text} would be read as {read}; put the one that you mean in quotes"))
    } else {
        Ok(())
    }
}

/// Whether `key` is an entry of a table whose names are the user's own, and whose values are text.
pub(super) fn is_in_a_table_of_text(key: &str) -> bool {
    let mut tables = key.rsplit('.').skip(1);
    // A job or a queue may itself be named `env`.
    tables.any(|table| KEPT_TABLES.contains(&table)) && key.contains("handler")
}

fn from_toml_table(table: &DeTable, text: &str) -> Spelled {
    let entries = table.iter();
    entries.map(|(name, value)| (name.get_ref().to_string(), from_toml(value, text))).collect()
}

fn from_toml(value: &toml::Spanned<DeValue>, text: &str) -> Spelled {
    match value.get_ref() {
        DeValue::Table(table) => from_toml_table(table, text),
        DeValue::Array(values) => values.iter().map(|value| from_toml(value, text)).collect(),
        DeValue::String(_) => Spelled::Null,
        _ => text.get(value.span()).into(),
    }
}

fn from_yaml(value: &Yaml) -> Spelled {
    match value {
        Yaml::Hash(table) => table
            .iter()
            .map(|(name, value)| (name.as_str().unwrap_or_default(), from_yaml(value)))
            .collect(),
        Yaml::Array(values) => values.iter().map(from_yaml).collect(),
        scalar => scalar.as_str().into(),
    }
}

/// Loads YAML as if each scalar stood in quotes.
#[derive(Default)]
struct QuotingLoader(YamlLoader);

impl MarkedEventReceiver for QuotingLoader {
    fn on_event(&mut self, mut event: Event, mark: Marker) {
        if let Event::Scalar(_, style, ..) = &mut event {
            *style = TScalarStyle::SingleQuoted;
        }
        self.0.on_event(event, mark);
    }
}
