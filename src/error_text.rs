//! Turns the errors of libraries into text for people.

/// Writes an error and each of its causes on one line.
pub(crate) fn with_causes(error: &dyn std::error::Error) -> String {
    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |cause| cause.source()) {
        // Some errors quote their cause themselves.
        if !text.ends_with(&cause.to_string()) {
            text = format!("{text}: {cause}");
        }
    }
    text
}
