//! The values of a message that templates can name.

use std::cell::OnceCell;
use std::collections::{BTreeMap, HashMap};

use serde_json::Value;
use serde_json::value::RawValue;

use super::path::{Path, Root};
use super::{Message, number};

/// A message, with each of its parts read at most once and only if a template names it.
pub(crate) struct Fields<'a> {
    message: &'a Message,
    roots: [OnceCell<Option<Value>>; 4],
    /// The payload's floats as they were written, by their address in its parsed form.
    literals: OnceCell<HashMap<*const Value, &'a str>>,
}

/// A value as text, or what is wrong with it.
pub(super) type Found = Result<String, &'static str>;

impl<'a> Fields<'a> {
    pub fn new(message: &'a Message) -> Self {
        Self { message, roots: Default::default(), literals: OnceCell::new() }
    }

    /// The text at `path`: one, or with a wildcard one for each element.
    pub(super) fn texts(&self, path: &Path) -> Vec<Found> {
        match self.values(path) {
            Ok(values) => values.into_iter().map(|value| self.text(value)).collect(),
            Err(problem) => vec![Err(problem)],
        }
    }

    /// As `texts`, but an array gives its elements, and what has no text is passed over.
    pub(super) fn any_texts(&self, path: &Path) -> Vec<String> {
        let values = self.values(path).into_iter().flatten().flatten();
        values
            .flat_map(|value| value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice))
            .filter_map(|value| self.text(Some(value)).ok())
            .collect()
    }

    fn root(&self, root: Root) -> Result<&Value, &'static str> {
        let value = self.roots[root as usize].get_or_init(|| match root {
            Root::Payload => serde_json::from_slice(self.message.json_bytes()).ok(),
            Root::Headers => Some(Value::Object(self.message.headers.clone())),
            Root::Properties => serde_json::to_value(&self.message.properties).ok(),
            Root::RoutingKey => Some(self.message.routing_key.as_str().into()),
        });
        value.as_ref().ok_or("is missing: the body cannot be read as JSON")
    }

    fn values(&self, path: &Path) -> Result<Vec<Option<&Value>>, &'static str> {
        let root = self.root(path.root)?;
        let Some((list, elements)) = &path.wildcard else {
            return Ok(vec![path.value.query(root).first()]);
        };
        // A wildcard over nothing matches nothing, which must not pass for an empty list.
        match list.query(root).first() {
            Some(Value::Array(_) | Value::Object(_)) => {}
            Some(_) => return Err("is not a list"),
            None => return Err("is missing"),
        }
        Ok(elements
            .query(root)
            .into_iter()
            .map(|element| path.value.query(element).first())
            .collect())
    }

    fn text(&self, value: Option<&Value>) -> Found {
        match value.ok_or("is missing")? {
            Value::String(text) if text.is_empty() => Err("is empty"),
            Value::String(text) => Ok(text.clone()),
            Value::Bool(flag) => Ok(flag.to_string()),
            float @ Value::Number(number) if number.is_f64() => {
                // Parsing rounded it, as it does any integer past 64 bits.
                let rounded = number.to_string();
                let literal = self.literals().get(&std::ptr::from_ref(float)).copied();
                number::spell(literal.unwrap_or(&rounded)).ok_or("is a number out of range")
            }
            Value::Number(integer) => Ok(integer.to_string()),
            Value::Null => Err("is null"),
            Value::Array(_) => Err("is an array"),
            Value::Object(_) => Err("is an object"),
        }
    }

    fn literals(&self) -> &HashMap<*const Value, &'a str> {
        self.literals.get_or_init(|| {
            let mut literals = HashMap::new();
            if let (Ok(parsed), Some(written)) = (self.root(Root::Payload), self.message.payload())
            {
                find_literals(parsed, written, &mut literals);
            }
            literals
        })
    }
}

/// Walks both forms of one JSON value in step. The parser has limited its depth to 128.
fn find_literals<'a>(
    parsed: &Value,
    written: &'a RawValue,
    literals: &mut HashMap<*const Value, &'a str>,
) {
    match parsed {
        Value::Number(number) if number.is_f64() => {
            literals.insert(parsed, written.get());
        }
        Value::Array(elements) => {
            let written: Vec<&RawValue> = serde_json::from_str(written.get()).unwrap_or_default();
            for (parsed, written) in elements.iter().zip(written) {
                find_literals(parsed, written, literals);
            }
        }
        Value::Object(_) => {
            let written: BTreeMap<String, &RawValue> =
                serde_json::from_str(written.get()).unwrap_or_default();
            for (name, written) in written {
                find_literals(&parsed[&name], written, literals);
            }
        }
        _ => {}
    }
}
