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
    /// The paths of the list and of its elements. Each element is asked for `value` by itself,
    /// so that one which lacks it is noticed.
    pub wildcard: Option<(JsonPath, JsonPath)>,
    pub value: JsonPath,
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
        let parse = |segments: &[&str]| {
            JsonPath::parse(&format!("${}", segments.concat())).map_err(|error| {
                format!(
                    "it is not a JSONPath ({}); write an unusual name as ['x-name']",
                    error.message()
                )
            })
        };
        let segments = segments(rest);
        match segments.iter().filter(|segment| is_wildcard(segment)).count() {
            0 => Ok(Self { root, wildcard: None, value: parse(&segments)? }),
            1 => {
                let at = segments.iter().take_while(|segment| !is_wildcard(segment)).count();
                let wildcard = Some((parse(&segments[..at])?, parse(&segments[..=at])?));
                Ok(Self { root, wildcard, value: parse(&segments[at + 1..])? })
            }
            _ => Err("it has more than one wildcard".into()),
        }
    }
}

impl Path {
    pub fn has_wildcard(&self) -> bool {
        self.wildcard.is_some()
    }
}
