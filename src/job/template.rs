//! Text with `${…}` holes that are filled from a message.

use std::fmt;
use std::str::FromStr;

use super::Fields;
use super::fields::Found;
use super::path::{Path, unquoted};

#[derive(Clone, Debug)]
pub(crate) struct Template {
    source: String,
    parts: Vec<Part>,
}

#[derive(Clone, Debug)]
enum Part {
    Text(String),
    Hole { source: String, path: Path },
}

#[derive(Debug, thiserror::Error)]
#[error("in the template \"{template}\", {hole} {problem}")]
pub(crate) struct TemplateError {
    template: String,
    hole: String,
    problem: &'static str,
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
            let path = hole.parse().map_err(|problem| format!("${{{hole}}}: {problem}"))?;
            parts.push(Part::Hole { source: hole.trim().to_owned(), path });
            rest = &inside[end + 1..];
        }
        parts.push(Part::Text(rest.to_owned()));
        parts.retain(|part| !matches!(part, Part::Text(text) if text.is_empty()));

        let template = Self { source: source.to_owned(), parts };
        if template.parts.is_empty() {
            return Err("a template cannot be empty".into());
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
    fn paths(&self) -> impl Iterator<Item = &Path> {
        self.parts.iter().filter_map(|part| match part {
            Part::Hole { path, .. } => Some(path),
            Part::Text(_) => None,
        })
    }

    pub fn wildcards(&self) -> usize {
        self.paths().filter(|path| path.has_wildcard()).count()
    }

    pub fn is_constant(&self) -> bool {
        self.paths().next().is_none()
    }

    /// One text, or with a wildcard one for each element. They are put together only as they are
    /// taken, so that a caller can stop at its bounds.
    pub fn render_each(
        &self,
        fields: &Fields,
    ) -> Result<impl Iterator<Item = String>, TemplateError> {
        self.combine(|path| fields.texts(path))
    }

    /// The text of a template with no wildcard.
    pub fn render(&self, fields: &Fields) -> Result<String, TemplateError> {
        Ok(self.render_each(fields)?.next().unwrap_or_default())
    }

    /// Every text that the message offers, for matching; none where a value is missing.
    pub fn render_any(&self, fields: &Fields) -> impl Iterator<Item = String> {
        self.combine(|path| fields.any_texts(path).into_iter().map(Ok).collect())
            .into_iter()
            .flatten()
    }

    fn combine<F>(
        &self,
        texts: F,
    ) -> Result<impl Iterator<Item = String> + use<'_, F>, TemplateError>
    where
        F: Fn(&Path) -> Vec<Found>,
    {
        let mut holes: Vec<Vec<String>> = Vec::new();
        for part in &self.parts {
            if let Part::Hole { source, path } = part {
                let failed = |problem| TemplateError {
                    template: self.source.clone(),
                    hole: source.clone(),
                    problem,
                };
                holes.push(texts(path).into_iter().collect::<Result<_, _>>().map_err(failed)?);
            }
        }
        // A hole with one text repeats it beside each text of a hole that has many.
        let count = holes.iter().map(Vec::len).filter(|&texts| texts != 1).min().unwrap_or(1);
        Ok((0..count).map(move |index| {
            let mut holes = holes.iter().filter_map(|texts| texts.get(index).or(texts.first()));
            let pieces = self.parts.iter().filter_map(|part| match part {
                Part::Text(text) => Some(text.as_str()),
                Part::Hole { .. } => holes.next().map(String::as_str),
            });
            pieces.collect()
        }))
    }
}

#[cfg(test)]
mod tests;
