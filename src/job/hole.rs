//! What stands between a template's `${` and `}`: a path, or several with `??` between them.

use std::str::FromStr;

use super::Fields;
use super::node::{Node, Problem};
use super::path::{Path, unquote, unquoted};

#[derive(Clone, Debug)]
pub(super) struct Hole {
    pub source: String,
    /// The first that has a value fills the hole.
    paths: Vec<Path>,
    literal: Option<String>,
}

/// The parts of `source` between the `??` that stand outside quotes.
fn alternatives(source: &str) -> Vec<&str> {
    let (mut alternatives, mut start) = (Vec::new(), 0);
    for (at, _) in unquoted(source) {
        if at >= start && source[at..].starts_with("??") {
            alternatives.push(source[start..at].trim());
            start = at + 2;
        }
    }
    alternatives.push(source[start..].trim());
    alternatives
}

impl FromStr for Hole {
    type Err = String;

    fn from_str(source: &str) -> Result<Self, String> {
        let mut alternatives = alternatives(source);
        let has_several = alternatives.len() > 1;
        let literal = alternatives.pop_if(|last| has_several && last.starts_with('\''));
        let literal = literal.map(|quoted| {
            let inside = quoted[1..].strip_suffix('\'').filter(|_| unquoted(quoted).count() == 0);
            let text = inside.and_then(unquote).filter(|text| !text.is_empty());
            text.ok_or("a literal is text that is not empty, in single quotes")
        });
        let path = |text: &str| match text.chars().next() {
            Some('\'' | '"' | '0'..='9') => {
                Err("only the last after ?? may be a literal, in single quotes".to_owned())
            }
            _ => text.parse(),
        };
        Ok(Self {
            source: source.trim().to_owned(),
            paths: alternatives.into_iter().map(path).collect::<Result<_, _>>()?,
            literal: literal.transpose()?,
        })
    }
}

/// Fails for a value that the producer left out. One of the wrong sort is for the caller to refuse.
fn present(value: Node<'_>) -> Result<Node<'_>, Problem> {
    value.text().err().filter(Problem::is_absence).map_or(Ok(value), Err)
}

impl Hole {
    pub fn has_wildcard(&self) -> bool {
        self.paths.iter().any(Path::has_wildcard)
    }

    /// The value of a hole with no wildcard.
    pub fn value<'a>(&'a self, fields: &'a Fields) -> Result<Node<'a>, Problem> {
        self.first(|path| present(fields.start_of(path)?), |literal| literal)
    }

    /// Its value, or one for each match of its wildcard.
    pub fn values<'a>(&'a self, fields: &'a Fields) -> Result<Vec<Node<'a>>, Problem> {
        let read = |path: &Path| match path.wildcard {
            Some(_) => fields.each(path),
            None => Ok(vec![present(fields.start_of(path)?)?]),
        };
        self.first(read, |literal| vec![literal])
    }

    /// As `values`, with the elements of an array in its place.
    pub fn offers<'a>(&'a self, fields: &'a Fields) -> Result<Vec<Node<'a>>, Problem> {
        let values = self.values(fields)?.into_iter();
        Ok(values.flat_map(|value| value.elements().unwrap_or_else(|| vec![value])).collect())
    }

    /// Only an absent value is passed over: after a wrong one, the next could name another key.
    fn first<'a, T>(
        &'a self,
        read: impl Fn(&Path) -> Result<T, Problem>,
        from_literal: impl FnOnce(Node<'a>) -> T,
    ) -> Result<T, Problem> {
        let mut absence = Problem::MISSING;
        for path in &self.paths {
            match read(path) {
                Err(problem) if problem.is_absence() => absence = problem,
                found => return found,
            }
        }
        self.literal.as_deref().map(Node::Text).map(from_literal).ok_or(absence)
    }
}
