//! Points in time, as producers and people write them.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;

use super::values::Period;

/// In the year 9000, so that a time with a period added can still be written in RFC 3339.
const LAST_SECOND: f64 = 222e9;

/// Reads RFC 3339 or Unix seconds. A time before 1970 counts as 1970: both have passed.
pub(crate) fn parse_time(text: &str) -> Result<SystemTime, String> {
    let text = text.trim();
    let seconds = match (text.parse::<f64>(), OffsetDateTime::parse(text, &Rfc3339)) {
        (Ok(seconds), _) if seconds.is_finite() => seconds,
        (_, Ok(time)) => (time - OffsetDateTime::UNIX_EPOCH).as_seconds_f64(),
        _ => {
            return Err(format!(
                "{:?} is not a time; write Unix seconds, or RFC 3339 with its offset, as in \"2031-05-17T09:30:00Z\"",
                excerpt(text)
            ));
        }
    };
    if seconds > LAST_SECOND {
        let text = excerpt(text);
        return Err(format!("{text:?} is thousands of years away; is it in milliseconds?"));
    }
    Ok(UNIX_EPOCH + Duration::from_secs_f64(seconds.max(0.0)))
}

pub(crate) enum Expiry {
    At(SystemTime),
    /// From when the job was due.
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
        ] {
            let expected = UNIX_EPOCH + Duration::from_millis(1_936_776_600_500);
            assert_eq!(parse_time(text), Ok(expected), "{text}");
        }
        for long_ago in ["0", "-5", "0001-01-01T00:00:00Z"] {
            assert_eq!(parse_time(long_ago), Ok(UNIX_EPOCH), "{long_ago}");
        }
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
