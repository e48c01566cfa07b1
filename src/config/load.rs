//! From a file and the environment to a valid [`Config`].

use std::path::Path;

use config::{Environment, File, FileFormat, Value, ValueKind};

use super::secret::read_file;
use super::spelling::{AsSpelled, is_in_a_table_of_text};
use super::{Config, advice, defaults};

/// A config that cannot be used. The message names the key and the fix, and holds no secret.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ConfigError(pub(crate) String);

impl ConfigError {
    pub(crate) fn at(key: impl std::fmt::Display, problem: impl std::fmt::Display) -> Self {
        Self(format!("{key}: {problem}"))
    }
}

impl Config {
    /// Reads a `.toml`, `.yaml` or `.yml` file, applies the `LEASEHOLD__*` variables, and
    /// validates the result. It uses no network.
    pub fn load(path: impl AsRef<Path>) -> Result<Self, ConfigError> {
        let path = path.as_ref();
        let format = match path.extension().unwrap_or_default().to_ascii_lowercase().to_str() {
            Some("toml") => FileFormat::Toml,
            Some("yaml" | "yml") => FileFormat::Yaml,
            _ => {
                return Err(ConfigError::at(
                    path.display(),
                    "the name must end in .toml, .yaml or .yml",
                ));
            }
        };
        let text = read_file(path).map_err(|error| {
            ConfigError(format!(
                "{error}; give a UTF-8 file with --config, or write one with `leasehold init`"
            ))
        })?;
        let config =
            Self::parse(&text, format).map_err(|error| ConfigError::at(path.display(), error))?;
        Ok(Self { path: Some(path.to_owned()), ..config })
    }

    /// As [`load`](Self::load), from TOML text.
    pub fn from_toml(text: &str) -> Result<Self, ConfigError> {
        Self::parse(text, FileFormat::Toml)
    }

    pub(super) fn parse(text: &str, format: FileFormat) -> Result<Self, ConfigError> {
        let mut given = config::Config::builder()
            .add_source(File::from_str(text.trim_start_matches('\u{feff}'), AsSpelled(format)))
            .add_source(Environment::with_prefix("LEASEHOLD").separator("__"))
            .build()
            .map_err(|error| explain_syntax(error, text, format))?
            .cache;
        let mut blank = Vec::new();
        tidy(&mut given, "", &mut blank)?;
        // First as it is written, so that a mistake is reported where it stands.
        let written: Self = given.clone().try_deserialize().map_err(explain_value)?;
        written.validate_defaults()?;
        defaults::apply(&mut given);
        let mut config: Self = given.clone().try_deserialize().map_err(explain_value)?;
        config.given = given.try_deserialize().map_err(explain_value)?;
        config.blank = blank;
        config.complete();
        config.validate()?;
        Ok(config)
    }
}

/// Moves the keys that YAML left without a value to `blank`, and refuses what would be misread.
fn tidy(value: &mut Value, key: &str, blank: &mut Vec<String>) -> Result<(), ConfigError> {
    const COUNTS: [&str; 8] = [
        "concurrency",
        "attempts",
        "running",
        "processes",
        "in_flight",
        "max_jobs",
        "keys",
        "wait_for_replicas",
    ];
    let name = key.rsplit('.').next().unwrap_or_default();
    match &mut value.kind {
        ValueKind::Table(table) => {
            for (name, value) in table.iter_mut() {
                tidy(value, format!("{key}.{name}").trim_start_matches('.'), blank)?;
            }
            table.retain(|_, value| value.kind != ValueKind::Nil);
            Ok(())
        }
        ValueKind::Nil => {
            blank.push(key.to_owned());
            Ok(())
        }
        _ if is_in_a_table_of_text(key) => Ok(()),
        ValueKind::Float(number) if COUNTS.contains(&name) && number.fract() != 0.0 => {
            Err(ConfigError::at(key, "must be a whole number"))
        }
        ValueKind::Boolean(_) if COUNTS.contains(&name) => {
            Err(ConfigError::at(key, "must be a whole number"))
        }
        // 007 would become "7".
        kind if matches!(name, "password" | "token") && !matches!(kind, ValueKind::String(_)) => {
            Err(ConfigError::at(key, "must be text; put it in quotes"))
        }
        _ => Ok(()),
    }
}

/// Adds the likely cause, where the parser's own message would not lead to it.
fn explain_syntax(error: config::ConfigError, text: &str, format: FileFormat) -> ConfigError {
    let error = explain(error);
    let line_with = |is_it: fn(&str) -> bool| text.lines().position(is_it).map(|index| index + 1);
    let is_yaml = format == FileFormat::Yaml;
    let fix = if let Some(line) = line_with(|line| line.contains('\u{a0}')) {
        // Text that was copied from a web page has these, and no editor shows them.
        format!("line {line} has a no-break space, so type that space again")
    } else if let Some(line) = line_with(|line| line.starts_with("```")) {
        format!("remove line {line} and its twin, which are Markdown")
    } else if is_yaml && line_with(|line| line.starts_with('[')).is_some() {
        "if this is TOML, the file's name must end in .toml".to_owned()
    } else if !is_yaml && line_with(|line| line.trim_end() == "jobs:").is_some() {
        "if this is YAML, the file's name must end in .yaml".to_owned()
    } else if is_yaml && error.0.contains("while parsing a flow") && text.contains("${") {
        "between brackets or braces, put a template in quotes".to_owned()
    } else {
        return error;
    };
    ConfigError(format!("{error}; {fix}"))
}

fn explain_value(error: config::ConfigError) -> ConfigError {
    ConfigError(advice::add(explain(error).0, &Config::schema_as_json()))
}

/// Words the library's error for people, leaving out the text that it quotes: that may be a password.
fn explain(error: config::ConfigError) -> ConfigError {
    use config::ConfigError::{At, FileParse, Type};
    match error {
        At { error, key: Some(key), .. } => ConfigError::at(key, explain(*error)),
        At { error, .. } => explain(*error),
        Type { key: Some(key), expected, .. } => {
            ConfigError::at(key, format!("must be {expected}"))
        }
        Type { expected, .. } => ConfigError(format!("must be {expected}")),
        FileParse { cause, .. } => {
            let cause = cause.to_string();
            let is_excerpt = |line: &&str| {
                line.trim_start_matches([' ', '0', '1', '2', '3', '4', '5', '6', '7', '8', '9'])
                    .starts_with('|')
            };
            ConfigError(
                cause.lines().filter(|line| !is_excerpt(line)).collect::<Vec<_>>().join(": "),
            )
        }
        other => ConfigError(reword(&other.to_string())),
    }
}

fn reword(message: &str) -> String {
    let quoted: Vec<&str> = message.split('`').skip(1).step_by(2).collect();
    if let (true, [unknown, known @ ..]) = (message.starts_with("unknown field"), quoted.as_slice())
    {
        let nearest = known.iter().min_by_key(|key| strsim::damerau_levenshtein(key, unknown));
        return match nearest.filter(|key| strsim::damerau_levenshtein(key, unknown) <= 2) {
            Some(key) => format!("unknown key `{unknown}`; did you mean `{key}`?"),
            None => format!("unknown key `{unknown}`; the keys here are {}", known.join(", ")),
        };
    }
    match message.rsplit_once(", expected ") {
        Some((_, expected)) if message.starts_with("invalid ") => {
            format!(
                "must be {}",
                if expected.starts_with("struct") { "a table of keys" } else { expected }
            )
        }
        _ => message.to_owned(),
    }
}
