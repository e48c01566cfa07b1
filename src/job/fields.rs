//! The values of a message that templates can name.

use std::borrow::Cow;
use std::cell::OnceCell;
use std::collections::HashMap;

use serde_json::Value;
use serde_json::value::RawValue;

use super::node::{Node, Problem};
use super::path::{Path, Root, Search, Selector};
use super::payload::NoPayload;
use super::{Message, json};

/// A message, with each of its parts read only if a template names it.
pub(crate) struct Fields<'a> {
    message: &'a Message,
    body_bound: usize,
    payload: OnceCell<Result<Cow<'a, RawValue>, NoPayload>>,
    /// By root. The payload is parsed whole only for a search.
    trees: [OnceCell<Value>; 4],
    /// Where the payload's text has the scalars that its tree may have altered, by their address.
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

    /// The value at `path`; or, if it has a wildcard, the list that this ranges over.
    pub(super) fn start_of(&self, path: &Path) -> Result<Node<'_>, Problem> {
        let root = match path.root {
            Root::Payload => {
                Node::Written(self.payload().map_err(|why| Problem::NoPayload(why.clone()))?)
            }
            Root::Headers => Node::Table(&self.message.headers),
            Root::Properties => Node::Parsed(self.tree(Root::Properties)),
            Root::RoutingKey => Node::Text(&self.message.routing_key),
        };
        Ok(root.follow(&path.steps))
    }

    /// The value at `path`, or with a wildcard one for each match.
    pub(super) fn each(&self, path: &Path) -> Result<Vec<Node<'_>>, Problem> {
        let start = self.start_of(path)?;
        let Some(wildcard) = &path.wildcard else { return Ok(vec![start]) };
        let children = match start.elements() {
            Some(none) if none.is_empty() => return Ok(none),
            Some(elements) => elements,
            None => start.members().ok_or_else(|| {
                let absence = start.text().err().filter(Problem::is_absence);
                absence.unwrap_or(Problem::Unfit("is not a list"))
            })?,
        };
        let found: Vec<_> = match &wildcard.selector {
            Selector::All => children.iter().map(|child| child.follow(&wildcard.then)).collect(),
            Selector::Search(search) => {
                let matches = self.search(path, start, search)?.into_iter();
                matches
                    .map(|found| self.exact(path.root, Node::Parsed(found).follow(&wildcard.then)))
                    .collect()
            }
        };
        // Only an empty array may leave a job without the keys of a template.
        if found.is_empty() { Err(Problem::Absent("matches nothing")) } else { Ok(found) }
    }

    fn search(&self, path: &Path, list: Node, search: &Search) -> Result<Vec<&Value>, Problem> {
        if let Node::Written(list) = list
            && search.descends
            && path.steps.len() + json::depth(list) > json::MAX_DEPTH
        {
            return Err(Problem::Unreadable("cannot search more than 127 levels of nesting"));
        }
        Ok(search.query.query(self.tree(path.root)).all())
    }

    fn tree(&self, root: Root) -> &Value {
        self.trees[root as usize].get_or_init(|| match root {
            Root::Payload => self.payload().map_or(Value::Null, |payload| {
                serde_json::from_str(payload.get())
                    .or_else(|_| serde_json::from_str(&json::approximate(payload)))
                    .unwrap_or_default()
            }),
            Root::Headers => Value::Object(self.message.headers.clone()),
            Root::Properties => serde_json::to_value(&self.message.properties).unwrap_or_default(),
            Root::RoutingKey => self.message.routing_key.as_str().into(),
        })
    }

    /// What a search found, as the producer wrote it.
    fn exact<'n>(&'n self, root: Root, found: Node<'n>) -> Node<'n> {
        let (Root::Payload, Node::Parsed(value)) = (root, found) else { return found };
        let (true, Ok(payload)) = (may_be_altered(value), self.payload()) else { return found };
        let offsets = self.offsets.get_or_init(|| {
            let mut offsets = HashMap::new();
            let twin = serde_json::from_str(&json::offsets(payload)).unwrap_or_default();
            pair_up(self.tree(Root::Payload), &twin, &mut offsets);
            offsets
        });
        let offset = offsets.get(&std::ptr::from_ref(value));
        offset.and_then(|&at| json::scalar_at(payload, at)).map_or(Node::Missing, Node::Written)
    }
}

/// Parsing rounds fractions and integers past 64 bits; `json::approximate` makes the other two.
fn may_be_altered(value: &Value) -> bool {
    value.is_f64() || value.is_null() || value.as_str().is_some_and(|t| t.contains('\u{fffd}'))
}

/// Walks a tree and its twin of offsets in step. The parser has limited their depth.
fn pair_up(tree: &Value, twin: &Value, offsets: &mut HashMap<*const Value, usize>) {
    match (tree, twin) {
        (Value::Array(tree), Value::Array(twin)) => {
            tree.iter().zip(twin).for_each(|(tree, twin)| pair_up(tree, twin, offsets));
        }
        (Value::Object(tree), Value::Object(twin)) => {
            tree.values().zip(twin.values()).for_each(|(tree, twin)| pair_up(tree, twin, offsets));
        }
        _ if may_be_altered(tree) => {
            offsets.extend(twin.as_u64().map(|at| (std::ptr::from_ref(tree), at as usize)));
        }
        _ => {}
    }
}
