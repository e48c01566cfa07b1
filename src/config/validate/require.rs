//! The checks and ranges that the rules of several sections are made of.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::time::Duration;

use crate::config::{ConfigError, Period};
use crate::job::MAX_DELAY;

pub(super) type ValidationResult = Result<(), ConfigError>;

pub(super) const CONCURRENCY: RangeInclusive<usize> = 1..=MAX_CONCURRENCY;
pub(in crate::config) const MAX_CONCURRENCY: usize = 30_000;
pub(crate) const LEASE_RANGE: RangeInclusive<Period> =
    Period(Duration::from_millis(200))..=Period::seconds(24 * 3600);
pub(super) const NONZERO_TIME: RangeInclusive<Period> =
    Period(Duration::from_millis(1))..=Period(MAX_DELAY);
pub(super) const MAX_AMQP_STRING: usize = 255;

pub(super) fn require(holds: bool, key: impl Display, problem: impl Display) -> ValidationResult {
    if holds { Ok(()) } else { Err(ConfigError::at(key, problem)) }
}

pub(super) fn require_range<T: PartialOrd + Display>(
    key: impl Display,
    value: impl Into<Option<T>>,
    range: RangeInclusive<T>,
) -> ValidationResult {
    let Some(value) = value.into() else { return Ok(()) };
    require(
        range.contains(&value),
        key,
        format!("must be from {} to {}, not {value}", range.start(), range.end()),
    )
}

/// Refuses a name that is unfit for Redis keys, metric labels and headers.
pub(super) fn require_plain_name(key: impl Display, name: &str) -> ValidationResult {
    let plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "_-.:/".contains(c));
    let problem = "the name must be 1 to 200 letters, digits and _ - . : /";
    require(plain && (1..=200).contains(&name.len()), key, problem)
}

pub(super) fn require_amqp_name(key: impl Display, name: &str, longest: usize) -> ValidationResult {
    let fits = name.len() <= longest && !name.contains(char::is_control);
    require(fits, key, format!("a name must be at most {longest} bytes, with no control character"))
}
