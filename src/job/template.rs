//! Text with `${…}` holes that are filled from a message.

use std::fmt;
use std::str::FromStr;

use super::hole::Hole;
use super::node::{Node, Problem};
use super::path::unquoted;
use super::{Fields, NoPayload};

#[derive(Clone, Debug)]
pub(crate) struct Template {
    source: String,
    parts: Vec<Part>,
}

#[derive(Clone, Debug)]
enum Part {
    Text(String),
    Hole(Hole),
}

#[derive(Debug, thiserror::Error)]
#[error("in the template \"{template}\", {hole} {problem}")]
pub(crate) struct TemplateError {
    template: String,
    hole: String,
    problem: Problem,
}

impl TemplateError {
    pub fn is_too_large(&self) -> bool {
        self.problem == Problem::NoPayload(NoPayload::TooLarge)
    }
}

impl FromStr for Template {
    type Err = String;

    fn from_str(source: &str) -> Result<Self, String> {
        let mut parts = Vec::new();
        let mut rest = source;
        while let Some((text, after)) = rest.split_once('$') {
            parts.push(Part::Text(text.to_owned()));
            if let Some(after) = after.strip_prefix('$') {
                parts.push(Part::Text("$".to_owned()));
                rest = after;
                continue;
            }
            let inside =
                after.strip_prefix('{').ok_or("write ${…} for a value, or $$ for a dollar sign")?;
            let (end, _) =
                unquoted(inside).find(|&(_, c)| c == '}').ok_or("a ${ is never closed with }")?;
            let hole = &inside[..end];
            let hole = hole.parse().map_err(|problem| format!("${{{hole}}}: {problem}"))?;
            parts.push(Part::Hole(hole));
            rest = &inside[end + 1..];
        }
        parts.push(Part::Text(rest.to_owned()));
        parts.retain(|part| !matches!(part, Part::Text(text) if text.is_empty()));

        let template = Self { source: source.to_owned(), parts };
        if template.parts.is_empty() {
            return Err("a template cannot be empty; write one like \"account:${payload.id}\", or remove the key".into());
        }
        if template.wildcards() > 1 {
            return Err("a template may have only one wildcard".into());
        }
        Ok(template)
    }
}

impl fmt::Display for Template {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.source)
    }
}

impl Template {
    fn holes(&self) -> impl Iterator<Item = &Hole> {
        self.parts.iter().filter_map(|part| match part {
            Part::Hole(hole) => Some(hole),
            Part::Text(_) => None,
        })
    }

    pub fn wildcards(&self) -> usize {
        self.holes().filter(|hole| hole.has_wildcard()).count()
    }

    pub fn is_constant(&self) -> bool {
        self.holes().next().is_none()
    }

    /// Whether some message could make it give a text with this prefix.
    pub fn may_start_with(&self, prefix: &str) -> bool {
        let constant = self.parts.iter().map_while(|part| match part {
            Part::Text(text) => Some(text.as_str()),
            Part::Hole(_) => None,
        });
        let start: String = constant.collect();
        // A prefix that is written as a template is a mistake, though a value could spell it.
        let could_go_on = !self.is_constant() && !prefix.contains("${");
        start.starts_with(prefix) || (could_go_on && prefix.starts_with(&start))
    }

    /// The text of a template with no wildcard.
    pub fn render(&self, fields: &Fields) -> Result<String, TemplateError> {
        self.render_parts(&self.parts, fields)
    }

    /// As `render`, but `None` where a value is missing, null or empty. One that is an array or an
    /// object, or that stands in a body which cannot be read, is still an error.
    pub fn render_optional(&self, fields: &Fields) -> Result<Option<String>, TemplateError> {
        match self.render(fields) {
            Err(error) if error.problem.is_absence() => Ok(None),
            rendered => rendered.map(Some),
        }
    }

    /// Gives `take` one text, or with a wildcard one for each element. They are put together only
    /// as they are taken, so that a caller can stop at its bounds.
    pub fn render_each<E: From<TemplateError>>(
        &self,
        fields: &Fields,
        mut take: impl FnMut(String) -> Result<(), E>,
    ) -> Result<(), E> {
        let wildcard = self.parts.iter().enumerate().find_map(|(at, part)| match part {
            Part::Hole(hole) if hole.has_wildcard() => Some((at, hole)),
            _ => None,
        });
        let Some((at, hole)) = wildcard else { return take(self.render(fields)?) };
        let before = self.render_parts(&self.parts[..at], fields)?;
        let values = hole.values(fields).map_err(|problem| self.blame(hole, problem))?;
        let after = self.render_parts(&self.parts[at + 1..], fields)?;
        values.into_iter().try_for_each(|value| {
            let text = value.text().map_err(|problem| self.blame(hole, problem))?;
            take([&*before, &text, &after].concat())
        })
    }

    /// Every text that the message offers, for matching: an array offers its elements, and what has
    /// no text is passed over. An error stands for a value that is there, but cannot be read.
    pub fn render_any<'a>(
        &'a self,
        fields: &'a Fields,
    ) -> impl Iterator<Item = Result<String, TemplateError>> {
        let offer = |hole: &'a Hole| hole.offers(fields).map_err(|why| self.blame(hole, why));
        let (offers, error) = match self.holes().map(offer).collect::<Result<Vec<_>, _>>() {
            Ok(offers) => (offers, None),
            Err(error) => (vec![Vec::new()], Some(error)),
        };
        // A hole with one value repeats it beside each value of a hole that has many.
        let count = offers.iter().map(Vec::len).filter(|&values| values != 1).min().unwrap_or(1);
        let texts = (0..count).map(move |index| {
            let mut values =
                offers.iter().filter_map(|values| values.get(index).or(values.first()));
            self.fill(&self.parts, |_| values.next().copied().ok_or(Problem::MISSING))
        });
        let counts = |text: &Result<_, TemplateError>| {
            text.as_ref().err().is_none_or(|error| error.problem.may_hide_a_text())
        };
        error.map(Err).into_iter().chain(texts).filter(counts)
    }

    fn render_parts(&self, parts: &[Part], fields: &Fields) -> Result<String, TemplateError> {
        self.fill(parts, |hole| hole.value(fields))
    }

    fn fill<'a>(
        &self,
        parts: &'a [Part],
        mut value: impl FnMut(&'a Hole) -> Result<Node<'a>, Problem>,
    ) -> Result<String, TemplateError> {
        let mut text = String::with_capacity(self.source.len());
        for part in parts {
            match part {
                Part::Text(constant) => text += constant,
                Part::Hole(hole) => {
                    let filling = value(hole).and_then(Node::text);
                    text += &filling.map_err(|problem| self.blame(hole, problem))?;
                }
            }
        }
        Ok(text)
    }

    fn blame(&self, hole: &Hole, problem: Problem) -> TemplateError {
        TemplateError { template: self.source.clone(), hole: hole.source.clone(), problem }
    }
}

#[cfg(test)]
mod fuzz;
#[cfg(test)]
mod tests;
