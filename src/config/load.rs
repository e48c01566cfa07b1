//! Reads a file and the environment into a valid [`Config`].

use std::path::Path;

use config::{Environment, File, Value, ValueKind};
use serde::Deserialize;

use super::explain::explain;
use super::file_format::{FileFormat, child_key, is_in_text_table};
use super::secret::read_file;
use super::{Config, ConfigError, JobConfig, defaults};

/// The `[defaults]` of a config, without its other sections.
#[derive(Deserialize)]
struct DefaultsSection {
    defaults: Option<JobConfig>,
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
            .add_source(File::from_str(text.trim_start_matches('\u{feff}'), format))
            .add_source(Environment::with_prefix("LEASEHOLD").separator("__"))
            .build()
            .map_err(|error| explain_syntax(&error, text, format))?
            .cache;
        let mut blank_keys = Vec::new();
        check_scalars(&mut given, "", &mut blank_keys)?;
        // The defaults are checked by themselves, so that a mistake in them is not blamed on a job.
        let DefaultsSection { defaults } = deserialize(&given)?;
        defaults::apply(&mut given);
        // The raw values are kept beside the typed ones, for a reload to compare.
        let mut config = Self { raw_values: deserialize(&given)?, ..deserialize(&given)? };
        if let Some(defaults) = defaults {
            config.validate_defaults(defaults)?;
        }
        config.fill_dependent_defaults();
        config.validate_blank_keys(&blank_keys)?;
        config.validate()?;
        Ok(config)
    }
}

fn deserialize<'de, T: Deserialize<'de>>(given: &Value) -> Result<T, ConfigError> {
    T::deserialize(given.clone())
        .map_err(|error| explain(error, &given.kind, &Config::schema_as_json()))
}

/// Refuses the scalars that the `config` crate would silently convert, such as 2.5 for a count.
/// The keys that YAML left without a value are moved to `blank_keys`.
fn check_scalars(
    value: &mut Value,
    key: &str,
    blank_keys: &mut Vec<String>,
) -> Result<(), ConfigError> {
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
    let is_count = COUNTS.contains(&name);
    match &mut value.kind {
        ValueKind::Table(table) => {
            for (name, value) in table.iter_mut() {
                check_scalars(value, &child_key(key, name), blank_keys)?;
            }
            table.retain(|_, value| value.kind != ValueKind::Nil);
        }
        ValueKind::Nil => blank_keys.push(key.to_owned()),
        ValueKind::String(_) => {}
        // In a handler's `env` or `headers` the user chooses the names, so the rules below do not apply.
        _ if is_in_text_table(key) => {}
        ValueKind::Float(number) if number.fract() == 0.0 && is_count => {}
        ValueKind::Float(_) | ValueKind::Boolean(_) if is_count => {
            return Err(ConfigError::at(key, "must be a whole number"));
        }
        // An unquoted 007 would become the password "7".
        _ if matches!(name, "password" | "token") => {
            return Err(ConfigError::at(key, "must be text; put it in quotes"));
        }
        _ => {}
    }
    Ok(())
}

/// Adds the likely cause to a syntax error, where the parser's own message would not lead to it.
fn explain_syntax(error: &config::ConfigError, text: &str, format: FileFormat) -> ConfigError {
    let error = error.to_string();
    let line_with =
        |matches: fn(&str) -> bool| text.lines().position(matches).map(|index| index + 1);
    let is_yaml = format == FileFormat::Yaml;
    let fix = if let Some(line) = line_with(|line| line.contains('\u{a0}')) {
        // Text that was copied from a web page has no-break spaces, and no editor shows them.
        format!("line {line} has a no-break space, so type that space again")
    } else if let Some(line) = line_with(|line| line.starts_with("```")) {
        format!("remove line {line} and its twin, which are Markdown")
    } else if is_yaml && line_with(|line| line.starts_with('[')).is_some() {
        "if this is TOML, the file's name must end in .toml".to_owned()
    } else if !is_yaml && line_with(|line| line.trim_end() == "jobs:").is_some() {
        "if this is YAML, the file's name must end in .yaml".to_owned()
    } else if is_yaml && error.contains("while parsing a flow") && text.contains("${") {
        "between brackets or braces, put a template in quotes".to_owned()
    } else {
        return ConfigError(error);
    };
    ConfigError(format!("{error}; {fix}"))
}
