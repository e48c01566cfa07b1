//! Parses points in time and expiries, as producers and people write them.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use jiff::SignedDuration;
use jiff::civil::{self, DateTime, Time};

use super::values::Period;

/// The last Unix second that is accepted. It is in the year 9000, so that a time with a period added
/// can still be written in RFC 3339.
const MAX_UNIX_SECONDS: f64 = 222e9;

/// Reads RFC 3339 or Unix seconds. A time before 1970 counts as 1970: both have passed.
pub(crate) fn parse_time(text: &str) -> Result<SystemTime, String> {
    let text = text.trim();
    let seconds = match (text.parse::<f64>(), parse_rfc3339(text)) {
        (Ok(seconds), _) if seconds.is_finite() => seconds,
        (_, Some(since_epoch)) => since_epoch.as_secs_f64(),
        _ => {
            return Err(format!(
                "{:?} is not a time; write Unix seconds, or RFC 3339 with its offset, as in \"2031-05-17T09:30:00Z\"",
                excerpt(text)
            ));
        }
    };
    if seconds > MAX_UNIX_SECONDS {
        let text = excerpt(text);
        return Err(format!("{text:?} is thousands of years away; is it in milliseconds?"));
    }
    Ok(UNIX_EPOCH + Duration::from_secs_f64(seconds.max(0.0)))
}

/// Returns the time since 1970. jiff reads the date and the clock time, but the layout is checked
/// here, as jiff takes much of ISO 8601 and refuses a few texts that RFC 3339 allows.
fn parse_rfc3339(text: &str) -> Option<SignedDuration> {
    const EPOCH: DateTime = civil::datetime(1970, 1, 1, 0, 0, 0, 0);
    let layout = |part: &str| part.replace(|c: char| c.is_ascii_digit(), "0");
    // Any character may stand between the date and the clock time.
    let (date, clock, rest) = (text.get(..10)?, text.get(11..19)?, text.get(19..)?);
    let (fraction, offset) = rest.split_at(rest.find(['Z', 'z', '+', '-'])?);
    let is_fraction = fraction.is_empty() || layout(fraction).trim_end_matches('0') == ".";
    if layout(date) != "0000-00-00" || layout(clock) != "00:00:00" || !is_fraction {
        return None;
    }
    let offset = match layout(offset).as_str() {
        "Z" | "z" => SignedDuration::ZERO,
        "+00:00" | "-00:00" => {
            let length = offset[1..].parse::<Time>().ok()?.duration_since(Time::midnight());
            if offset.starts_with('-') { -length } else { length }
        }
        _ => return None,
    };
    // Digits beyond nanoseconds are dropped.
    let fraction = fraction.get(..10).unwrap_or(fraction);
    let local: DateTime = format!("{date}T{clock}{fraction}").parse().ok()?;
    let since_epoch = local.duration_since(EPOCH) - offset;
    if !clock.ends_with("60") {
        return Some(since_epoch);
    }
    // jiff reads a leap second as second 59. It counts as the month's end, and is valid only there.
    let rest_of_second = 1_000_000_000 - i64::from(local.subsec_nanosecond());
    let end = since_epoch + SignedDuration::from_nanos(rest_of_second);
    let utc = EPOCH.checked_add(end).ok()?;
    (utc.day() == 1 && utc.time() == Time::midnight()).then_some(end)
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
            "2031-05-17_09:30:00.500000000999-00:00",
        ] {
            let expected = UNIX_EPOCH + Duration::from_millis(1_936_776_600_500);
            assert_eq!(parse_time(text), Ok(expected), "{text}");
        }
        for long_ago in ["0", "-5", "0001-01-01T00:00:00Z"] {
            assert_eq!(parse_time(long_ago), Ok(UNIX_EPOCH), "{long_ago}");
        }
    }

    #[test]
    fn only_the_rfc_3339_part_of_iso_8601_is_read() {
        for text in [
            "2031-05-17T09:30Z",
            "20310517T093000Z",
            "2031-05-17T09:30:00,5Z",
            "2031-05-17T09:30:00.Z",
            "2031-05-17T09:30:00+0530",
            "2031-05-17T09:30:00+24:00",
            "2031-05-17T09:30:00Z[UTC]",
            "2031-05-17T09:30:60Z",
        ] {
            assert!(parse_time(text).unwrap_err().contains("is not a time"), "{text}");
        }
        assert_eq!(parse_time("2017-01-01T00:59:60+01:00"), parse_time("2017-01-01T00:00:00Z"));
    }

    #[test]
    fn what_could_be_several_times_or_none_is_refused() {
        for text in
            ["2031-05-17T09:30:00", "2031-05-17", "2031-02-30T00:00:00Z", "NaN", "inf", "5m"]
        {
            assert!(parse_time(text).unwrap_err().contains("is not a time"), "{text}");
        }
        assert!(parse_time("1936776600500").unwrap_err().contains("milliseconds"));
    }
}
