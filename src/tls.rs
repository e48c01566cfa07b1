//! The one choice that all TLS clients share.

/// rustls panics unless the process has chosen its cryptography. A program's own choice stands.
#[allow(
    deprecated,
    reason = "ring has no post-quantum key exchange, but builds with a C compiler alone"
)]
pub(crate) fn install_provider() {
    let _ = rustls::crypto::ring::default_provider().install_default();
}
