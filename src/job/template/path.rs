//! Parses the JSONPath in a template's placeholder.
//!
//! A path is a root, plain steps, and at most one *wildcard*, which is any selector that can match several
//! values. A *segment* is the text of one step or wildcard.

use std::str::FromStr;

use serde_json_path::JsonPath;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Root {
    Payload,
    Headers,
    Properties,
    RoutingKey,
}

#[derive(Clone, Debug)]
pub(super) struct Path {
    pub root: Root,
    /// The steps from the root to the value, or to the list that the wildcard ranges over.
    pub steps: Vec<PathStep>,
    pub wildcard: Option<Wildcard>,
}

#[derive(Clone, Debug)]
pub(super) enum PathStep {
    Name(String),
    /// A negative index counts from the end.
    Index(i64),
}

#[derive(Clone, Debug)]
pub(super) struct Wildcard {
    pub selector: Selector,
    /// The steps from each match to its value. They are followed for each match by itself, so that a
    /// match which lacks the value is noticed.
    pub rest: Vec<PathStep>,
}

#[derive(Clone, Debug)]
pub(super) enum Selector {
    /// The selector is `[*]` or `.*`. Unlike a `Search`, it is evaluated without parsing the payload into a tree of
    /// `serde_json::Value`s.
    All,
    Search(Search),
}

/// A wildcard that needs the JSONPath library: a slice, a filter, a list of selectors or `..`.
#[derive(Clone, Debug)]
pub(super) struct Search {
    /// The query that leads from the root to the matches.
    pub query: JsonPath,
    /// Whether the wildcard is `..`, which searches all levels below.
    pub descends: bool,
}

/// Splits `path` into its segments, such as `.name`, `[…]` and `..name`, but never inside quotes or
/// brackets.
fn segments(path: &str) -> Vec<&str> {
    let mut starts = Vec::new();
    let (mut depth, mut previous) = (0_usize, ' ');
    for (at, character) in chars_outside_quotes(path) {
        if depth == 0 && matches!(character, '.' | '[') && previous != '.' {
            starts.push(at);
        }
        match character {
            '[' => depth += 1,
            ']' => depth = depth.saturating_sub(1),
            _ => {}
        }
        previous = character;
    }
    let ends = starts.iter().skip(1).copied().chain([path.len()]);
    starts.iter().zip(ends).map(|(&start, end)| &path[start..end]).collect()
}

/// The characters of `text` that are not inside a JSONPath string, with their offsets.
pub(super) fn chars_outside_quotes(text: &str) -> impl Iterator<Item = (usize, char)> {
    let (mut quote, mut escaped) = (None, false);
    text.char_indices().filter(move |&(_, character)| {
        match quote {
            None if matches!(character, '\'' | '"') => quote = Some(character),
            None => return true,
            Some(_) if escaped => escaped = false,
            Some(_) if character == '\\' => escaped = true,
            Some(open) if open == character => quote = None,
            Some(_) => {}
        }
        false
    })
}

fn is_wildcard(segment: &str) -> bool {
    segment.starts_with("..")
        || chars_outside_quotes(segment).any(|(_, c)| matches!(c, '*' | '?' | ':' | ','))
}

/// Filters and parentheses are limited, as the JSONPath parser's time doubles with each level of
/// nesting.
const MAX_NESTING: usize = 6;

impl FromStr for Path {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let (name, rest) = text.split_at(text.find(['.', '[']).unwrap_or(text.len()));
        let root = match name {
            "payload" => Root::Payload,
            "headers" => Root::Headers,
            "properties" => Root::Properties,
            "routing_key" => Root::RoutingKey,
            _ => {
                return Err("it must start with payload, headers, properties or routing_key".into());
            }
        };
        if chars_outside_quotes(rest).filter(|(_, c)| matches!(c, '?' | '(')).count() > MAX_NESTING
        {
            return Err(format!("it has more than {MAX_NESTING} filters and parentheses"));
        }
        let segments = segments(rest);
        let at = segments.iter().take_while(|segment| !is_wildcard(segment)).count();
        let (before, from_wildcard) = segments.split_at(at);
        let wildcard = from_wildcard.split_first().map(|(wildcard, after)| {
            if after.iter().any(|segment| is_wildcard(segment)) {
                return Err("it has more than one wildcard".to_owned());
            }
            let query = parse(&segments[..=at])?;
            let selector = match wildcard.trim_end() {
                "[*]" | ".*" => Selector::All,
                other => Selector::Search(Search { query, descends: other.contains("..") }),
            };
            Ok(Wildcard { selector, rest: steps(after)? })
        });
        Ok(Self { root, wildcard: wildcard.transpose()?, steps: steps(before)? })
    }
}

fn parse(segments: &[&str]) -> Result<JsonPath, String> {
    JsonPath::parse(&format!("${}", segments.concat().trim_end())).map_err(|error| {
        format!("it is not a JSONPath ({}); write an unusual name as ['x-name']", error.message())
    })
}

fn steps(segments: &[&str]) -> Result<Vec<PathStep>, String> {
    parse(segments)?;
    let read = |segment: &&str| step(segment.trim_end()).ok_or(format!("{segment} is not a name"));
    segments.iter().map(read).collect()
}

/// Parses a valid segment that is no wildcard.
fn step(segment: &str) -> Option<PathStep> {
    if let Some(name) = segment.strip_prefix('.') {
        return Some(PathStep::Name(name.to_owned()));
    }
    let selector = segment.strip_prefix('[')?.strip_suffix(']')?.trim();
    let Some(name) = selector.strip_prefix('\'').and_then(|name| name.strip_suffix('\'')) else {
        let name = serde_json::from_str(selector).map(PathStep::Name);
        return name.ok().or_else(|| selector.parse().map(PathStep::Index).ok());
    };
    unescape(name).map(PathStep::Name)
}

/// Resolves the escapes of a text that stood between single quotes. They are JSON's escapes, apart from
/// those of the two quotes.
pub(super) fn unescape(inside: &str) -> Option<String> {
    let as_json = inside.replace(r"\'", "'").replace('"', r#"\""#);
    serde_json::from_str(&format!("\"{as_json}\"")).ok()
}
