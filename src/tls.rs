//! Sets up TLS clients: the choice of cryptography, and the PEM files that a config's `tls` table names.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::{
    ClientConfig, ConfigBuilder, DigitallySignedStruct, RootCertStore, SignatureScheme,
    WantsVerifier,
};
use rustls_platform_verifier::BuilderVerifierExt;

use crate::config::TlsConfig;

/// Chooses the cryptography for the process, as rustls panics without one. A choice that the program
/// has already made stands.
#[allow(
    deprecated,
    reason = "ring has no post-quantum key exchange, but builds with a C compiler alone"
)]
pub(crate) fn install_provider() {
    let _ = rustls::crypto::ring::default_provider().install_default();
}

/// The contents of the PEM files that a `tls` table names.
#[derive(PartialEq)]
pub(crate) struct PemFiles {
    authorities: Option<String>,
    /// The client's certificate chain and its private key.
    identity: Option<(String, String)>,
}

impl PemFiles {
    pub fn read(files: &TlsConfig) -> Result<Self, String> {
        Ok(Self {
            authorities: files.read_ca().map_err(|error| error.to_string())?,
            identity: files.read_identity().map_err(|error| error.to_string())?,
        })
    }

    pub fn client_config(&self) -> Result<ClientConfig, String> {
        let builder = builder()?;
        let builder = match &self.authorities {
            Some(pem) => builder.with_root_certificates(authorities(pem)?),
            None => builder
                .with_platform_verifier()
                .map_err(|cause| format!("cannot set up TLS: {cause}"))?,
        };
        Ok(match &self.identity {
            Some((chain, key)) => certificates(chain)
                .zip(PrivateKeyDer::from_pem_slice(key.as_bytes()).ok())
                .and_then(|(chain, key)| builder.with_client_auth_cert(chain, key).ok())
                .ok_or("tls.cert_file and tls.key_file must hold a PEM certificate and its key")?,
            None => builder.with_no_client_auth(),
        })
    }
}

fn builder() -> Result<ConfigBuilder<ClientConfig, WantsVerifier>, String> {
    let provider = CryptoProvider::get_default().ok_or("cannot set up TLS: no provider")?;
    ClientConfig::builder_with_provider(Arc::clone(provider))
        .with_safe_default_protocol_versions()
        .map_err(|cause| format!("cannot set up TLS: {cause}"))
}

/// Returns a client config that encrypts, but accepts any server. Use it only where the alternative is
/// plain text.
pub(crate) fn unverified_client_config() -> Result<ClientConfig, String> {
    let builder = builder()?;
    let schemes = builder.crypto_provider().signature_verification_algorithms.supported_schemes();
    let verifier = Arc::new(AcceptAnyServer { schemes });
    Ok(builder.dangerous().with_custom_certificate_verifier(verifier).with_no_client_auth())
}

/// A verifier that accepts every certificate and every signature. A signature by an unverified
/// certificate proves nothing, and rustls cannot read the X.509 version 1 certificates that many
/// PostgreSQL servers have.
#[derive(Debug)]
struct AcceptAnyServer {
    schemes: Vec<SignatureScheme>,
}

impl ServerCertVerifier for AcceptAnyServer {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.schemes.clone()
    }
}

fn certificates(pem: &str) -> Option<Vec<CertificateDer<'static>>> {
    let found: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem.as_bytes()).collect();
    found.ok().filter(|found| !found.is_empty())
}

fn authorities(pem: &str) -> Result<RootCertStore, &'static str> {
    let mut store = RootCertStore::empty();
    let (added, _) = store.add_parsable_certificates(certificates(pem).unwrap_or_default());
    (added > 0).then_some(store).ok_or("tls.ca_file holds no PEM certificate")
}
