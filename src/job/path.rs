//! The JSONPath between a template's `${` and `}`.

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
    /// To the value, or to the list that the wildcard ranges over.
    pub steps: Vec<Step>,
    pub wildcard: Option<Wildcard>,
}

#[derive(Clone, Debug)]
pub(super) enum Step {
    Name(String),
    /// A negative one counts from the end.
    Index(i64),
}

#[derive(Clone, Debug)]
pub(super) struct Wildcard {
    pub selector: Selector,
    /// From each match to its value. Each is asked by itself, so that one which lacks it is noticed.
    pub then: Vec<Step>,
}

#[derive(Clone, Debug)]
pub(super) enum Selector {
    /// `[*]`, which needs no parsed tree.
    All,
    Search(Search),
}

/// A slice, a filter, a list of selectors or `..`.
#[derive(Clone, Debug)]
pub(super) struct Search {
    /// From the root to the matches.
    pub query: JsonPath,
    pub descends: bool,
}

/// The selectors of `path` that stand outside quotes and brackets: `.name`, `[…]` or `..name`.
fn segments(path: &str) -> Vec<&str> {
    let mut starts = Vec::new();
    let (mut depth, mut previous) = (0_usize, ' ');
    for (at, character) in unquoted(path) {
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
pub(super) fn unquoted(text: &str) -> impl Iterator<Item = (usize, char)> {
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
    segment.starts_with("..") || unquoted(segment).any(|(_, c)| matches!(c, '*' | '?' | ':' | ','))
}

/// The JSONPath parser's time doubles with each level of nesting.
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
        if unquoted(rest).filter(|(_, c)| matches!(c, '?' | '(')).count() > MAX_NESTING {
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
            Ok(Wildcard { selector, then: steps(after)? })
        });
        Ok(Self { root, wildcard: wildcard.transpose()?, steps: steps(before)? })
    }
}

fn parse(segments: &[&str]) -> Result<JsonPath, String> {
    JsonPath::parse(&format!("${}", segments.concat().trim_end())).map_err(|error| {
        format!("it is not a JSONPath ({}); write an unusual name as ['x-name']", error.message())
    })
}

fn steps(segments: &[&str]) -> Result<Vec<Step>, String> {
    parse(segments)?;
    let read = |segment: &&str| step(segment.trim_end()).ok_or(format!("{segment} is not a name"));
    segments.iter().map(read).collect()
}

/// What a valid segment that is no wildcard selects.
fn step(segment: &str) -> Option<Step> {
    if let Some(name) = segment.strip_prefix('.') {
        return Some(Step::Name(name.to_owned()));
    }
    let selector = segment.strip_prefix('[')?.strip_suffix(']')?.trim();
    let Some(name) = selector.strip_prefix('\'').and_then(|name| name.strip_suffix('\'')) else {
        let name = serde_json::from_str(selector).map(Step::Name);
        return name.ok().or_else(|| selector.parse().map(Step::Index).ok());
    };
    unquote(name).map(Step::Name)
}

/// The text between single quotes. Its escapes are JSON's, but for those of the two quotes.
pub(super) fn unquote(inside: &str) -> Option<String> {
    let as_json = inside.replace(r"\'", "'").replace('"', r#"\""#);
    serde_json::from_str(&format!("\"{as_json}\"")).ok()
}

impl Path {
    pub fn has_wildcard(&self) -> bool {
        self.wildcard.is_some()
    }
}
