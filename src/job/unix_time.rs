//! Tells the unit of a Unix time from its size, as producers count in seconds or in parts of them.

/// The last Unix second that is accepted. It is in the year 9000, so that a time with a period added can still be
/// written in RFC 3339. As a number of milliseconds it is in 1977, so no time of a job can be read in two units.
pub(crate) const MAX_UNIX_SECONDS: u64 = 222_000_000_000;

/// Reads seconds, milliseconds, microseconds or nanoseconds. Returns `None` if the number is too large for any.
pub(crate) fn seconds_of_unix_time(number: f64) -> Option<f64> {
    let in_each_unit = [1.0, 1e3, 1e6, 1e9].map(|per_second| number / per_second);
    in_each_unit.into_iter().find(|&seconds| seconds <= MAX_UNIX_SECONDS as f64)
}
