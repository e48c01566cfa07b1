//! Reading JSON that a person has typed or saved.

use serde_json::value::RawValue;

use crate::error::Error;

/// `what` names the text in an error.
pub(super) fn json(text: &[u8], what: impl std::fmt::Display) -> Result<Box<RawValue>, Error> {
    serde_json::from_slice(text).map_err(|cause| {
        // The parser counts lines within this one text, which would contradict `what`.
        let cause = cause.to_string().replace(" at line 1 column", " at column");
        Error::invalid(format!("{what} is not JSON: {cause}. It must be UTF-8, with text in double quotes, as in {{\"name\": \"Ada\"}}"))
    })
}
