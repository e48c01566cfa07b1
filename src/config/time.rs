//! Parses points in time and expiries, as producers and people write them.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use jiff::tz::Offset;
use jiff::{Timestamp, civil};

use super::values::Period;
use crate::job::{MAX_UNIX_SECONDS, seconds_of_unix_time};

/// Reads an ISO 8601 time that has an offset, or a Unix time. A time before 1970 counts as 1970: both
/// have passed.
pub(crate) fn parse_time(text: &str) -> Result<SystemTime, String> {
    let text = text.trim();
    match (text.parse::<f64>(), text.parse::<Timestamp>()) {
        (Ok(number), _) if number.is_finite() => {
            let seconds = seconds_of_unix_time(number)
                .ok_or_else(|| format!("{:?} is thousands of years away", excerpt(text)))?;
            Ok(UNIX_EPOCH + Duration::from_secs_f64(seconds.max(0.0)))
        }
        (_, Ok(time)) => Ok(within_range(time)),
        _ => Err(format!(
            "{:?} is not a time; write a Unix time, or a date and time with its offset, as in \"2031-05-17T09:30:00Z\"",
            excerpt(text)
        )),
    }
}

/// As `parse_time`, for a producer whose times are in UTC unless they say otherwise.
pub(crate) fn parse_time_in_utc(text: &str) -> Result<SystemTime, String> {
    parse_time(text).or_else(|problem| {
        let local = text.trim().parse::<civil::DateTime>();
        local.and_then(|local| Offset::UTC.to_timestamp(local)).map(within_range).or(Err(problem))
    })
}

fn within_range(time: Timestamp) -> SystemTime {
    let since_epoch = Duration::try_from(time.as_duration()).unwrap_or_default();
    UNIX_EPOCH + since_epoch.min(Duration::from_secs(MAX_UNIX_SECONDS))
}

pub(crate) enum Expiry {
    At(SystemTime),
    /// The job expires this long after it was due.
    After(Period),
}

/// Reads a time, or else a duration.
pub(crate) fn parse_expiry(text: &str) -> Result<Expiry, String> {
    parse_time(text).map(Expiry::At).or_else(|problem| {
        text.parse()
            .map(Expiry::After)
            .map_err(|_| format!("{problem} (a duration such as \"5m\" will also do)"))
    })
}

/// The start of a text, short enough to quote in an error.
fn excerpt(text: &str) -> &str {
    &text[..text.floor_char_boundary(100)]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_way_to_write_a_time_gives_the_same_one() {
        for text in [
            "1936776600.5",
            " 1.9367766005e9 ",
            "2031-05-17T09:30:00.5Z",
            "2031-05-17t09:30:00.500000z",
            "2031-05-17 15:00:00.500+05:30",
            "2031-05-16T23:30:00.5-10:00",
            "1936776600500",
            "1936776600500000",
            "2031-05-17T09:30:00.5+0000",
            "2031-05-17T15:00:00,5+0530",
            "2031-05-17T11:30:00.5+02",
            "20310517T093000.5Z",
            "2031-05-17T11:30:00.5+02:00[Europe/Berlin]",
        ] {
            let expected = UNIX_EPOCH + Duration::from_millis(1_936_776_600_500);
            assert_eq!(parse_time(text), Ok(expected), "{text}");
        }
        for long_ago in ["0", "-5", "0001-01-01T00:00:00Z"] {
            assert_eq!(parse_time(long_ago), Ok(UNIX_EPOCH), "{long_ago}");
        }
    }

    #[test]
    fn a_time_with_no_offset_is_in_utc_only_where_its_producer_says_so() {
        let expected = parse_time("2031-05-17T09:30:00.25Z").unwrap();
        assert_eq!(parse_time_in_utc("2031-05-17T09:30:00.250000"), Ok(expected));
        assert_eq!(parse_time_in_utc("2031-05-17T11:30:00.25+02:00"), Ok(expected));
        assert!(parse_time_in_utc("soon").unwrap_err().contains("is not a time"));
    }

    #[test]
    fn what_could_be_several_times_or_none_is_refused() {
        for text in
            ["2031-05-17T09:30:00", "2031-05-17", "2031-02-30T00:00:00Z", "NaN", "inf", "5m"]
        {
            assert!(parse_time(text).unwrap_err().contains("is not a time"), "{text}");
        }
        assert!(parse_time("1e30").unwrap_err().contains("thousands of years"));
    }
}
