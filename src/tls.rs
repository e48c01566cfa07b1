//! Sets up TLS clients: the choice of cryptography, and the PEM files that a config's `tls` table names.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{
    WantsClientCert, verify_server_cert_signed_by_trust_anchor, verify_server_name,
};
use rustls::crypto::{
    CryptoProvider, WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature,
};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{
    ClientConfig, ConfigBuilder, DigitallySignedStruct, RootCertStore, SignatureScheme,
    WantsVerifier,
};
use rustls_platform_verifier::BuilderVerifierExt;

use crate::config::{TlsConfig, Verification};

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
        self.with_identity(match &self.authorities {
            Some(pem) => builder.with_root_certificates(authorities(pem)?),
            None => builder
                .with_platform_verifier()
                .map_err(|cause| format!("cannot set up TLS: {cause}"))?,
        })
    }

    /// Returns a config that checks as much of a server's certificate as libpq would.
    pub fn postgres_client_config(
        &self,
        verification: Verification,
    ) -> Result<ClientConfig, String> {
        let trusted = match (&self.authorities, verification) {
            (_, Verification::Nothing) => None,
            (None, _) => return self.client_config(),
            (Some(pem), _) => Some((authorities(pem)?, certificates(pem).unwrap_or_default())),
        };
        let builder = builder()?;
        let verifier = PostgresVerifier {
            trusted,
            checks_name: verification == Verification::AuthorityAndName,
            algorithms: builder.crypto_provider().signature_verification_algorithms,
        };
        self.with_identity(builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier)))
    }

    fn with_identity(
        &self,
        builder: ConfigBuilder<ClientConfig, WantsClientCert>,
    ) -> Result<ClientConfig, String> {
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

#[derive(Debug)]
struct PostgresVerifier {
    /// The authorities, and their own certificates. Without them every certificate is accepted.
    trusted: Option<(RootCertStore, Vec<CertificateDer<'static>>)>,
    checks_name: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

impl PostgresVerifier {
    /// rustls cannot read the X.509 version 1 certificates that many PostgreSQL servers have, so their signatures go
    /// unchecked. Every other signature is checked, as channel binding relies on the server having the certificate's key.
    fn skips_signature(&self, certificate: &CertificateDer<'_>) -> bool {
        self.trusted.is_none() && ParsedCertificate::try_from(certificate).is_err()
    }
}

impl ServerCertVerifier for PostgresVerifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let Some((roots, own_certificates)) = &self.trusted else {
            return Ok(ServerCertVerified::assertion());
        };
        let (parsed, algorithms) = (certificate.try_into()?, self.algorithms.all);
        // PostgreSQL's manual has a server sign its own certificate, and its clients trust that very one.
        if !own_certificates.contains(certificate) {
            verify_server_cert_signed_by_trust_anchor(
                &parsed,
                roots,
                intermediates,
                now,
                algorithms,
            )?;
        }
        if self.checks_name {
            verify_server_name(&parsed, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        if self.skips_signature(certificate) {
            return Ok(HandshakeSignatureValid::assertion());
        }
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        if self.skips_signature(certificate) {
            return Ok(HandshakeSignatureValid::assertion());
        }
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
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
