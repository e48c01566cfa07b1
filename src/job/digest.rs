//! Makes short names: digests of data of any length, and random ids.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use ring::digest::{Context, SHA256};

/// Returns the first 128 bits of the SHA-256 of `parts`, as 22 URL-safe characters. Each part is
/// preceded by its length, so that `["ab", "c"]` and `["a", "bc"]` differ.
pub(crate) fn digest(parts: &[&[u8]]) -> String {
    let mut hash = Context::new(&SHA256);
    for part in parts {
        hash.update(&(part.len() as u64).to_be_bytes());
        hash.update(part);
    }
    BASE64_URL_SAFE_NO_PAD.encode(&hash.finish().as_ref()[..16])
}

/// Makes up an id for a message that has none.
pub(crate) fn random_id() -> String {
    uuid::Uuid::new_v4().to_string()
}
