//! Tells a refused TLS handshake from a dropped request. After a refusal the job cannot have run,
//! so it spends no attempt.

use std::error::Error;
use std::io;
use std::sync::Arc;

use rustls::pki_types::ServerName;
use rustls::{AlertDescription, ClientConfig};
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

/// Whether the endpoint refused our side of the handshake. Under TLS 1.3 the refusal comes only
/// after the connection seems to be made, but the endpoint has read no request.
pub(super) fn is_refusal(error: &(dyn Error + 'static)) -> bool {
    use AlertDescription::*;
    if let Some(rustls::Error::AlertReceived(alert)) = error.downcast_ref() {
        return matches!(
            alert,
            AccessDenied
                | BadCertificate
                | CertificateExpired
                | CertificateRequired
                | CertificateRevoked
                | CertificateUnknown
                | DecryptError
                | HandshakeFailure
                | UnknownCA
                | UnsupportedCertificate
        );
    }
    // The `source` of an I/O error skips the error that it wraps.
    let wrapped = error.downcast_ref().and_then(io::Error::get_ref).map(|inner| inner as _);
    wrapped.or_else(|| error.source()).is_some_and(is_refusal)
}

/// Makes a handshake, sends nothing, and waits for the endpoint to send something or to close.
pub(super) async fn handshake(config: Arc<ClientConfig>, host: &str, port: u16) -> io::Result<()> {
    let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
    let socket = TcpStream::connect((host, port)).await?;
    TlsConnector::from(config).connect(name, socket).await?.read_u8().await.map(drop)
}
