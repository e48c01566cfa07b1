//! Fuzz tests of the parsers for durations, rates, sizes and times.

use std::time::{Duration, SystemTime};

use super::{Expiry, Period, Rate, Size, parse_expiry};
use crate::fuzz::{self, Grammar};

const UNITS: &[&str] = &["ns", "us", "µs", "ms", "s", "m", "M", "h", "d", "y", "/", "1", ".5", "+"];

#[test]
fn a_duration_reads_back_as_it_is_printed() {
    let samples = &[
        "250ms",
        "1h 30m",
        "1.5s",
        "9years 2months",
        "1s 1000000000ns",
        "0",
        "18446744073709551615s 999999999ns",
    ];
    fuzz::run(
        |rng| Grammar { samples, words: UNITS }.text(rng),
        |text| {
            let Ok(period) = text.parse::<Period>() else { return false };
            assert_eq!(period.to_string().parse(), Ok(period));
            true
        },
    );
}

#[test]
fn a_rate_has_the_period_that_is_written_and_reads_back() {
    let samples = &["10/s", "600/m", "5/10s", "1/1.5h", "1000000/s", " 3 / 1m 30s"];
    fuzz::run(
        |rng| Grammar { samples, words: UNITS }.text(rng),
        |text| {
            let Ok(rate) = text.parse::<Rate>() else { return false };
            assert!(rate.interval() >= Duration::from_micros(1) && rate.burst() >= 1);
            assert_eq!(rate.to_string().parse::<Rate>().unwrap().interval(), rate.interval());
            let period = text.split_once('/').unwrap().1.trim();
            assert!(period.parse::<Period>().is_ok() || period.starts_with(char::is_alphabetic));
            true
        },
    );
}

#[test]
fn a_size_reads_back_as_it_is_printed() {
    let grammar = Grammar {
        samples: &["512KiB", "64 MiB", "1.5GB", "1000"],
        words: &["B", "k", "Ki", "EiB", ".5", "e3"],
    };
    fuzz::run(
        |rng| grammar.text(rng),
        |text| {
            let Ok(size) = text.parse::<Size>() else { return false };
            // The library counts in floating point, and no bound is this large.
            assert!(size.0 > 1 << 53 || size.to_string().parse() == Ok(size));
            true
        },
    );
}

#[test]
fn any_expiry_can_be_written_in_rfc_3339() {
    let grammar = Grammar {
        samples: &["2031-05-17T09:30:00.5+05:30", "8999-12-31T23:59:60Z", "1936776600.5", "9y"],
        words: &["T", "Z", ":", "+", "e9", "inf", "NaN", "23:59", "s"],
    };
    fuzz::run(
        |rng| grammar.text(rng),
        |text| {
            let time = match parse_expiry(text) {
                Ok(Expiry::At(time)) => time,
                Ok(Expiry::After(period)) => SystemTime::now() + *period,
                Err(_) => return false,
            };
            assert_eq!(humantime::format_rfc3339_seconds(time).to_string().len(), 20);
            true
        },
    );
}
