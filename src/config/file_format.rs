//! Parses TOML and YAML for the `config` crate, without changing text that was left unquoted.
//!
//! That crate's own parsers read `007` and `3.10` as numbers, which then come out as "7" and "3.1".
//! Here each scalar keeps its *spelling*, the characters that the file has for it, until its key
//! says whether the number or the text is meant.

use std::collections::{BTreeMap, HashMap};
use std::error::Error;

use config::{FileStoredFormat, Format, Map, Value, ValueKind};
use toml::de::{DeTable, DeValue};
use yaml_rust2::parser::{Event, Parser, Tag};
use yaml_rust2::scanner::TScalarStyle;
use yaml_rust2::{ScanError, Yaml};

/// The values of these keys keep their spelling.
const TEXT_KEYS: [&str; 3] = ["command", "dir", "type"];
/// The values in these tables of a handler keep their spelling.
const TEXT_TABLES: [&str; 2] = ["env", "headers"];
/// These keys name something on a server, so a value whose spelling would change is refused. A fleet
/// may already use the number's spelling there, and must not be moved to another name unasked.
const SERVER_NAME_KEYS: [&str; 9] =
    ["namespace", "queue", "formerly", "exchange", "routing_key", "name", "write", "read", "key"];

type ParseResult<T> = Result<T, Box<dyn Error + Send + Sync>>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum FileFormat {
    Toml,
    Yaml,
}

impl FileStoredFormat for FileFormat {
    fn file_extensions(&self) -> &'static [&'static str] {
        &[]
    }
}

impl Format for FileFormat {
    fn parse(&self, _origin: Option<&String>, text: &str) -> ParseResult<Map<String, Value>> {
        let root = match self {
            Self::Toml => parse_toml(text)?,
            Self::Yaml => parse_yaml(text)?,
        };
        match root.into_value("")?.kind {
            ValueKind::Table(table) => Ok(table),
            _ => Err("the file must be a table of keys".into()),
        }
    }
}

/// A value as the file has it.
#[derive(Clone)]
enum FileValue {
    Scalar { parsed: ValueKind, spelling: String },
    List(Vec<FileValue>),
    Table(BTreeMap<String, FileValue>),
}

impl FileValue {
    /// Chooses between the parsed value and the spelling of each scalar at or below `key`.
    fn into_value(self, key: &str) -> Result<Value, String> {
        match self {
            Self::Table(table) => {
                let mut values = Map::new();
                for (name, value) in table {
                    let value = value.into_value(&child_key(key, &name))?;
                    values.insert(name, value);
                }
                Ok(values.into())
            }
            Self::List(list) => {
                let values = list.into_iter().map(|value| value.into_value(key));
                Ok(values.collect::<Result<Vec<_>, _>>()?.into())
            }
            Self::Scalar { parsed, spelling } => {
                let name = key.rsplit('.').next().unwrap_or_default();
                if parsed == ValueKind::Nil || parsed.to_string() == spelling {
                    Ok(parsed.into())
                } else if TEXT_KEYS.contains(&name) || is_in_text_table(key) {
                    Ok(spelling.into())
                } else if SERVER_NAME_KEYS.contains(&name) {
                    Err(format!(
                        "{key}: {spelling} would be read as {parsed}; put the one that you mean in quotes"
                    ))
                } else {
                    Ok(parsed.into())
                }
            }
        }
    }
}

/// The dotted key of `name` in the table at `key`. The key of the whole file is empty.
pub(super) fn child_key(key: &str, name: &str) -> String {
    if key.is_empty() { name.to_owned() } else { format!("{key}.{name}") }
}

/// Whether `key` is in a handler's `env` or `headers`, where the user chooses the names and every
/// value is text.
pub(super) fn is_in_text_table(key: &str) -> bool {
    // A job or a handler may itself be named `env`, so only the part of the key below a handler counts.
    let below_handler = match key.strip_prefix("handlers.") {
        Some(from_name) => from_name.split_once('.'),
        None => key.split_once(".handler."),
    };
    below_handler
        .is_some_and(|(_, rest)| rest.rsplit('.').skip(1).any(|table| TEXT_TABLES.contains(&table)))
}

fn parse_toml(text: &str) -> ParseResult<FileValue> {
    // The error's own `Display` quotes the line, which may hold a password.
    let root = DeTable::parse(text).map_err(|error| {
        let Some(span) = error.span() else { return error.message().to_owned() };
        let before = &text[..text.floor_char_boundary(span.start)];
        let line = before.split('\n').count();
        let column = before.chars().rev().take_while(|&c| c != '\n').count() + 1;
        format!("TOML parse error at line {line}, column {column}: {}", error.message())
    })?;
    from_toml(&toml::Spanned::new(root.span(), DeValue::Table(root.into_inner())), text)
}

fn from_toml(value: &toml::Spanned<DeValue>, text: &str) -> ParseResult<FileValue> {
    let mut spelling = text.get(value.span()).unwrap_or_default();
    let parsed = match value.get_ref() {
        DeValue::Table(table) => {
            let members = table
                .iter()
                .map(|(name, value)| Ok((name.get_ref().to_string(), from_toml(value, text)?)));
            return members.collect::<ParseResult<_>>().map(FileValue::Table);
        }
        DeValue::Array(values) => {
            let values = values.iter().map(|value| from_toml(value, text));
            return values.collect::<ParseResult<_>>().map(FileValue::List);
        }
        DeValue::String(unquoted) => {
            spelling = unquoted;
            spelling.into()
        }
        DeValue::Integer(number) => i64::from_str_radix(number.as_str(), number.radix())?.into(),
        DeValue::Float(number) => match number.as_str().parse::<f64>()? {
            number if number.is_infinite() && !spelling.contains("inf") => {
                return Err("floating-point number overflowed".into());
            }
            number => number.into(),
        },
        DeValue::Boolean(truth) => (*truth).into(),
        DeValue::Datetime(time) => time.to_string().into(),
    };
    Ok(FileValue::Scalar { parsed, spelling: spelling.to_owned() })
}

fn parse_yaml(text: &str) -> ParseResult<FileValue> {
    let mut reader = YamlReader { parser: Parser::new_from_str(text), anchors: HashMap::new() };
    let mut documents = Vec::new();
    loop {
        match reader.parser.next_token()?.0 {
            Event::DocumentStart => documents.extend(reader.next_value("")?),
            Event::StreamEnd => break,
            _ => {}
        }
    }
    if documents.len() > 1 {
        return Err(format!("Got {} YAML documents, expected 1", documents.len()).into());
    }
    Ok(documents.pop().unwrap_or(FileValue::Table(BTreeMap::new())))
}

/// Builds values from the parser's events, as the library's own loader drops their spelling.
struct YamlReader<'a> {
    parser: Parser<std::str::Chars<'a>>,
    /// The values that have an anchor (`&name`), by the parser's number for the anchor.
    anchors: HashMap<usize, FileValue>,
}

impl YamlReader<'_> {
    /// Reads the value of `key`. Returns `None` at the end of a list or a table.
    fn next_value(&mut self, key: &str) -> ParseResult<Option<FileValue>> {
        let (value, anchor) = match self.parser.next_token()? {
            (Event::Scalar(spelling, style, anchor, tag), _) => {
                let parsed = parse_yaml_scalar(&spelling, style, tag)?;
                (FileValue::Scalar { parsed, spelling }, anchor)
            }
            (Event::SequenceStart(anchor, _), _) => {
                let values = std::iter::from_fn(|| self.next_value(key).transpose());
                (FileValue::List(values.collect::<ParseResult<_>>()?), anchor)
            }
            (Event::MappingStart(anchor, _), _) => (self.rest_of_table(key)?, anchor),
            (Event::Alias(anchor), position) => {
                let circular = || ScanError::new(position, "a value cannot contain itself");
                return Ok(Some(self.anchors.get(&anchor).ok_or_else(circular)?.clone()));
            }
            _ => return Ok(None),
        };
        // The parser gives 0 for a value without an anchor.
        if anchor != 0 {
            self.anchors.insert(anchor, value.clone());
        }
        Ok(Some(value))
    }

    fn rest_of_table(&mut self, key: &str) -> ParseResult<FileValue> {
        let mut table = BTreeMap::new();
        loop {
            let position = self.parser.peek()?.1;
            let name = match self.next_value(key)? {
                None => return Ok(FileValue::Table(table)),
                Some(FileValue::Scalar { parsed, spelling }) if parsed != ValueKind::Nil => {
                    // A name such as `007` has always been read as `7`, and one such as `3.10` as it is spelled. So
                    // only the first would change unasked if its spelling were kept, and is refused.
                    if !matches!(parsed, ValueKind::Float(_)) && parsed.to_string() != spelling {
                        let key = child_key(key, &parsed.to_string());
                        let fix =
                            "this name is spelled in another way in the file; put it in quotes";
                        return Err(format!("{key}: {fix}").into());
                    }
                    spelling
                }
                Some(_) => return Err(ScanError::new(position, "a key must be text").into()),
            };
            let value = self.next_value(&child_key(key, &name))?.ok_or("a key has no value")?;
            if table.insert(name.clone(), value).is_some() {
                let problem = format!("{name:?}: duplicated key in mapping");
                return Err(ScanError::new_string(position, problem).into());
            }
        }
    }
}

/// A scalar is text if it stands in quotes, or has a tag such as `!!str` that names no other type.
fn parse_yaml_scalar(text: &str, style: TScalarStyle, tag: Option<Tag>) -> ParseResult<ValueKind> {
    let has_text_tag =
        tag.is_some_and(|tag| !["bool", "int", "float", "null"].contains(&tag.suffix.as_str()));
    if style != TScalarStyle::Plain || has_text_tag {
        return Ok(text.into());
    }
    Ok(match Yaml::from_str(text) {
        Yaml::Null => ValueKind::Nil,
        Yaml::Boolean(truth) => truth.into(),
        Yaml::Integer(number) => number.into(),
        Yaml::Real(_) => match text.parse::<f64>() {
            Ok(number) => number.into(),
            Err(_) => return Err(format!("Parsing {text} as floating point number failed").into()),
        },
        _ => text.into(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_tables_below_a_handler_are_text() {
        for key in ["jobs.a.handler.env.N", "defaults.handler.headers.x.y", "handlers.env.env.N"] {
            assert!(is_in_text_table(key), "{key}");
        }
        for key in ["jobs.env.handler.processes", "handlers.env.processes", "jobs.a.handler.env"] {
            assert!(!is_in_text_table(key), "{key}");
        }
    }
}
