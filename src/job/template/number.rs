//! Gives each JSON number one spelling, so that `42`, `42.0` and `4.2e1` make the same key.

/// Past this power of ten a number is not written out.
const MAX_EXPONENT: i64 = 1000;

/// Spells a JSON number in plain decimal, with every digit and no needless zero.
pub(super) fn spell(literal: &str) -> Option<String> {
    let (sign, unsigned) = literal.strip_prefix('-').map_or(("", literal), |rest| ("-", rest));
    let (mantissa, exponent) = unsigned.split_once(['e', 'E']).unwrap_or((unsigned, "0"));
    let exponent = exponent.parse().ok().filter(|e| (-MAX_EXPONENT..=MAX_EXPONENT).contains(e))?;
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));

    let zeros = "0".repeat(i64::unsigned_abs(exponent) as usize);
    let digits = format!("{zeros}{whole}{fraction}{zeros}");
    let point = (zeros.len() + whole.len()).checked_add_signed(exponent as isize)?;
    let (whole, fraction) = digits.split_at_checked(point)?;
    Some(match (whole.trim_start_matches('0'), fraction.trim_end_matches('0')) {
        ("", "") => "0".to_owned(),
        (whole, "") => format!("{sign}{whole}"),
        ("", fraction) => format!("{sign}0.{fraction}"),
        (whole, fraction) => format!("{sign}{whole}.{fraction}"),
    })
}

#[cfg(test)]
mod tests {
    use super::spell;

    #[test]
    fn equal_numbers_are_spelled_alike_and_keep_every_digit() {
        for (literal, spelled) in [
            ("42.0", "42"),
            ("4.2e1", "42"),
            ("4200E-2", "42"),
            ("-0.0", "0"),
            ("-1.50", "-1.5"),
            ("1e-3", "0.001"),
            ("9007199254740993.0", "9007199254740993"),
            ("123456789012345678901234567890", "123456789012345678901234567890"),
        ] {
            assert_eq!(spell(literal).as_deref(), Some(spelled), "{literal}");
        }
        assert_eq!(spell("1e-99999999999"), None);
    }
}
