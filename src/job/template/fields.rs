//! Finds the values that a template's paths name in a message.
//!
//! The payload is normally read as text, only as far as a path leads. A *search* (a slice, a filter, a
//! list of selectors or `..`) needs the JSONPath library, and so a parsed tree. Parsing can alter a
//! scalar, so each such match is looked up again in the text.

use std::borrow::Cow;
use std::cell::OnceCell;
use std::collections::HashMap;

use serde_json::Value;
use serde_json::value::RawValue;

use super::path::{Path, Root, Search, Selector};
use super::value::{MessageValue, ValueError};
use crate::job::{Message, NoPayload, json};

/// A message, with each of its parts read only if a template names it.
pub(crate) struct Fields<'a> {
    message: &'a Message,
    body_bound: usize,
    payload: OnceCell<Result<Cow<'a, RawValue>, NoPayload>>,
    /// The parsed tree of each `Root`, at its index. The payload is parsed whole only for a search.
    trees: [OnceCell<Value>; 4],
    /// The offset in the payload's text of each scalar that parsing may have altered, by the scalar's
    /// address in the tree.
    offsets: OnceCell<HashMap<*const Value, usize>>,
}

impl<'a> Fields<'a> {
    /// A body of more than `body_bound` bytes, before or after inflating, is not read.
    pub fn new(message: &'a Message, body_bound: usize) -> Self {
        Self {
            message,
            body_bound,
            payload: OnceCell::new(),
            trees: Default::default(),
            offsets: OnceCell::new(),
        }
    }

    pub fn payload(&self) -> Result<&RawValue, &NoPayload> {
        self.payload.get_or_init(|| self.message.read_payload(self.body_bound)).as_deref()
    }

    /// The value at `path`. If the path has a wildcard, this is the list that the wildcard ranges over.
    pub(super) fn value_at(&self, path: &Path) -> Result<MessageValue<'_>, ValueError> {
        let root = match path.root {
            Root::Payload => {
                MessageValue::Raw(self.payload().map_err(|why| ValueError::NoPayload(why.clone()))?)
            }
            Root::Headers => MessageValue::Headers(&self.message.headers),
            Root::Properties => MessageValue::Parsed(self.tree(Root::Properties)),
            Root::RoutingKey => MessageValue::Text(&self.message.routing_key),
        };
        Ok(root.follow(&path.steps))
    }

    /// The value at `path`, or one value for each match of its wildcard.
    pub(super) fn matches_of(&self, path: &Path) -> Result<Vec<MessageValue<'_>>, ValueError> {
        let start = self.value_at(path)?;
        let Some(wildcard) = &path.wildcard else { return Ok(vec![start]) };
        // A wildcard ranges over an array's elements or an object's members. For any other value, the error
        // says whether it is absent or of the wrong type.
        let children = match start.elements() {
            Some(elements) if elements.is_empty() => return Ok(elements),
            Some(elements) => elements,
            None => start.members().ok_or_else(|| {
                let absence = start.text().err().filter(ValueError::is_absence);
                absence.unwrap_or(ValueError::WrongType("is not a list"))
            })?,
        };
        let found: Vec<_> = match &wildcard.selector {
            Selector::All => children.iter().map(|child| child.follow(&wildcard.rest)).collect(),
            Selector::Search(search) => {
                let matches = self.search(path, start, search)?.into_iter();
                let values =
                    matches.map(|found| MessageValue::Parsed(found).follow(&wildcard.rest));
                values.map(|value| self.as_written(path.root, value)).collect()
            }
        };
        // Only an empty array may leave a job without the keys of a template.
        if found.is_empty() { Err(ValueError::Absent("matches nothing")) } else { Ok(found) }
    }

    fn search(
        &self,
        path: &Path,
        list: MessageValue,
        search: &Search,
    ) -> Result<Vec<&Value>, ValueError> {
        if let MessageValue::Raw(list) = list
            && search.descends
            && path.steps.len() + json::depth(list) > json::MAX_DEPTH
        {
            return Err(ValueError::Unreadable("cannot search more than 127 levels of nesting"));
        }
        Ok(search.query.query(self.tree(path.root)).all())
    }

    fn tree(&self, root: Root) -> &Value {
        self.trees[root as usize].get_or_init(|| match root {
            Root::Payload => self.payload().map_or(Value::Null, |payload| {
                serde_json::from_str(payload.get())
                    .or_else(|_| serde_json::from_str(&json::approximate_json(payload)))
                    .unwrap_or_default()
            }),
            Root::Headers => Value::Object(self.message.headers.clone()),
            Root::Properties => serde_json::to_value(&self.message.properties).unwrap_or_default(),
            Root::RoutingKey => self.message.routing_key.as_str().into(),
        })
    }

    /// Returns a value that a search found as the producer wrote it.
    fn as_written<'n>(&'n self, root: Root, found: MessageValue<'n>) -> MessageValue<'n> {
        let (Root::Payload, MessageValue::Parsed(value)) = (root, found) else { return found };
        if !may_be_altered(value) {
            return found;
        }
        let Ok(payload) = self.payload() else { return found };
        let offsets = self.offsets.get_or_init(|| {
            let mut offsets = HashMap::new();
            let offset_tree = serde_json::from_str(&json::offsets(payload)).unwrap_or_default();
            collect_offsets(self.tree(Root::Payload), &offset_tree, &mut offsets);
            offsets
        });
        let offset = offsets.get(&std::ptr::from_ref(value));
        offset
            .and_then(|&at| json::scalar_at(payload, at))
            .map_or(MessageValue::Missing, MessageValue::Raw)
    }
}

/// Parsing rounds fractions and integers past 64 bits. For what the parser refuses, `json::approximate_json`
/// puts in null (a number out of range, or too deep a nesting) and U+FFFD (half a surrogate pair).
fn may_be_altered(value: &Value) -> bool {
    value.is_f64() || value.is_null() || value.as_str().is_some_and(|t| t.contains('\u{fffd}'))
}

/// Walks a tree in step with its copy from `json::offsets`, in which each scalar is replaced by its offset in
/// the text. The parser has limited their depth.
fn collect_offsets(tree: &Value, offset_tree: &Value, offsets: &mut HashMap<*const Value, usize>) {
    match (tree, offset_tree) {
        (Value::Array(tree), Value::Array(offset_tree)) => {
            for (tree, offset_tree) in tree.iter().zip(offset_tree) {
                collect_offsets(tree, offset_tree, offsets);
            }
        }
        (Value::Object(tree), Value::Object(offset_tree)) => {
            for (tree, offset_tree) in tree.values().zip(offset_tree.values()) {
                collect_offsets(tree, offset_tree, offsets);
            }
        }
        _ if may_be_altered(tree) => {
            offsets.extend(offset_tree.as_u64().map(|at| (std::ptr::from_ref(tree), at as usize)));
        }
        _ => {}
    }
}
