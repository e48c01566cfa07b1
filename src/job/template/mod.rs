//! Templates, which are texts with `${…}` *placeholders* that are filled from a message.
//!
//! A placeholder has a *wildcard* if its path can match several values, as `${payload.items[*].sku}` does.

mod fields;
mod number;
mod path;
mod placeholder;
mod value;

use std::fmt;
use std::str::FromStr;

use super::NoPayload;
pub(crate) use fields::Fields;
use path::chars_outside_quotes;
use placeholder::Placeholder;
use value::{MessageValue, ValueError};

#[derive(Clone, Debug)]
pub(crate) struct Template {
    source: String,
    parts: Vec<Part>,
}

#[derive(Clone, Debug)]
enum Part {
    Text(String),
    Placeholder(Placeholder),
}

#[derive(Debug, thiserror::Error)]
#[error("in the template \"{template}\", {placeholder} {problem}")]
pub(crate) struct TemplateError {
    template: String,
    placeholder: String,
    problem: ValueError,
}

impl TemplateError {
    /// Whether the template needs the payload, and that is too large to be read.
    pub fn is_too_large(&self) -> bool {
        self.problem == ValueError::NoPayload(NoPayload::TooLarge)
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
            let (end, _) = chars_outside_quotes(inside)
                .find(|&(_, c)| c == '}')
                .ok_or("a ${ is never closed with }")?;
            let placeholder = &inside[..end];
            let placeholder =
                placeholder.parse().map_err(|problem| format!("${{{placeholder}}}: {problem}"))?;
            parts.push(Part::Placeholder(placeholder));
            rest = &inside[end + 1..];
        }
        parts.push(Part::Text(rest.to_owned()));
        parts.retain(|part| !matches!(part, Part::Text(text) if text.is_empty()));

        let template = Self { source: source.to_owned(), parts };
        if template.parts.is_empty() {
            return Err("a template cannot be empty; write one like \"account:${payload.id}\", or remove the key".into());
        }
        if template.placeholders().filter(|placeholder| placeholder.has_wildcard()).count() > 1 {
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
    fn placeholders(&self) -> impl Iterator<Item = &Placeholder> {
        self.parts.iter().filter_map(|part| match part {
            Part::Placeholder(placeholder) => Some(placeholder),
            Part::Text(_) => None,
        })
    }

    pub fn has_wildcard(&self) -> bool {
        self.placeholders().any(Placeholder::has_wildcard)
    }

    pub fn is_constant(&self) -> bool {
        self.placeholders().next().is_none()
    }

    /// Whether some message could make the template give a text with this prefix.
    pub fn may_start_with(&self, prefix: &str) -> bool {
        let constant = self.parts.iter().map_while(|part| match part {
            Part::Text(text) => Some(text.as_str()),
            Part::Placeholder(_) => None,
        });
        let start: String = constant.collect();
        // A placeholder's value could supply the rest of the prefix. That is not assumed if the prefix has `${`,
        // as its author has then most likely mistaken it for a template.
        let could_go_on = !self.is_constant() && !prefix.contains("${");
        start.starts_with(prefix) || (could_go_on && prefix.starts_with(&start))
    }

    /// Renders a template that has no wildcard.
    pub fn render(&self, fields: &Fields) -> Result<String, TemplateError> {
        self.render_parts(&self.parts, fields)
    }

    /// Renders as `render` does, but returns `None` if a value is missing, null or empty. A value that
    /// is an array or an object, or that stands in a body which cannot be read, is still an error.
    pub fn render_optional(&self, fields: &Fields) -> Result<Option<String>, TemplateError> {
        match self.render(fields) {
            Err(error) if error.problem.is_absence() => Ok(None),
            rendered => rendered.map(Some),
        }
    }

    /// Calls `take` with the rendered text, or with one text for each match of the wildcard. Each text
    /// is put together only when it is taken, so that a caller can stop at its bounds.
    pub fn render_each<E: From<TemplateError>>(
        &self,
        fields: &Fields,
        mut take: impl FnMut(String) -> Result<(), E>,
    ) -> Result<(), E> {
        let wildcard = self.parts.iter().enumerate().find_map(|(at, part)| match part {
            Part::Placeholder(placeholder) if placeholder.has_wildcard() => Some((at, placeholder)),
            _ => None,
        });
        let Some((at, placeholder)) = wildcard else { return take(self.render(fields)?) };
        let before = self.render_parts(&self.parts[..at], fields)?;
        let values =
            placeholder.values(fields).map_err(|problem| self.error_at(placeholder, problem))?;
        let after = self.render_parts(&self.parts[at + 1..], fields)?;
        values.into_iter().try_for_each(|value| {
            let text = value.text().map_err(|problem| self.error_at(placeholder, problem))?;
            take([&*before, &text, &after].concat())
        })
    }

    /// Renders a queue's `type_from`, whose texts are compared with each job's `type` to route the message. An
    /// array gives a text for each element, two arrays are read side by side,
    /// and a value that has no text is skipped. An error stands for a value that is there, but cannot
    /// be read.
    pub fn render_any<'a>(
        &'a self,
        fields: &'a Fields,
    ) -> impl Iterator<Item = Result<String, TemplateError>> {
        let values_of = |placeholder: &'a Placeholder| {
            placeholder.flattened_values(fields).map_err(|why| self.error_at(placeholder, why))
        };
        let (candidates, error) =
            match self.placeholders().map(values_of).collect::<Result<Vec<_>, _>>() {
                Ok(candidates) => (candidates, None),
                // One empty list of values makes `count` 0, so only the error is given.
                Err(error) => (vec![Vec::new()], Some(error)),
            };
        // A placeholder with one value repeats it beside each value of a placeholder that has many.
        let count =
            candidates.iter().map(Vec::len).filter(|&values| values != 1).min().unwrap_or(1);
        let texts = (0..count).map(move |index| {
            let mut values =
                candidates.iter().filter_map(|values| values.get(index).or(values.first()));
            self.fill(&self.parts, |_| values.next().copied().ok_or(ValueError::MISSING))
        });
        let is_reported = |text: &Result<_, TemplateError>| {
            text.as_ref().err().is_none_or(|error| error.problem.may_hide_text())
        };
        error.map(Err).into_iter().chain(texts).filter(is_reported)
    }

    fn render_parts(&self, parts: &[Part], fields: &Fields) -> Result<String, TemplateError> {
        self.fill(parts, |placeholder| placeholder.value(fields))
    }

    fn fill<'a>(
        &self,
        parts: &'a [Part],
        mut value: impl FnMut(&'a Placeholder) -> Result<MessageValue<'a>, ValueError>,
    ) -> Result<String, TemplateError> {
        let mut text = String::with_capacity(self.source.len());
        for part in parts {
            match part {
                Part::Text(constant) => text += constant,
                Part::Placeholder(placeholder) => {
                    let filling = value(placeholder).and_then(MessageValue::text);
                    text += &filling.map_err(|problem| self.error_at(placeholder, problem))?;
                }
            }
        }
        Ok(text)
    }

    fn error_at(&self, placeholder: &Placeholder, problem: ValueError) -> TemplateError {
        TemplateError {
            template: self.source.clone(),
            placeholder: placeholder.source.clone(),
            problem,
        }
    }
}

#[cfg(test)]
mod fuzz;
#[cfg(test)]
mod tests;
