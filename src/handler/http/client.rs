//! The HTTP client for one endpoint. The client is rebuilt when its PEM files change, so that
//! certificates can be rotated with no restart.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use reqwest::{RequestBuilder, redirect};
use rustls::ClientConfig;
use tokio::time::{Instant, timeout};
use tracing::{info, warn};

use super::tls;
use crate::config::{SecretUrl, TlsConfig};
use crate::text::with_causes;
use crate::tls::PemFiles;

/// How long an idle connection is kept. This is below the 5 s after which Node, uvicorn and Apache
/// close one: a request that crosses such a close fails, and spends an attempt.
const IDLE_TIMEOUT: Duration = Duration::from_secs(4);
/// The PEM files are read at most this often.
const REREAD_INTERVAL: Duration = Duration::from_secs(1);
/// How long `why_unreachable` waits for the endpoint to refuse its extra handshake.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(1);
const PROXY_VARIABLES: [&str; 4] = ["HTTPS_PROXY", "https_proxy", "ALL_PROXY", "all_proxy"];

pub(super) struct EndpointClient {
    url: SecretUrl,
    connect_timeout: Duration,
    /// The paths of the PEM files, if the URL is https.
    files: Option<TlsConfig>,
    state: Mutex<ClientState>,
}

/// What was built from the PEM files when they were last usable.
struct ClientState {
    connections: reqwest::Client,
    tls: Option<(PemFiles, Arc<ClientConfig>)>,
    read_at: Instant,
    /// Why the files could not be used when they were last read.
    problem: Option<String>,
}

impl EndpointClient {
    pub fn new(
        url: SecretUrl,
        files: TlsConfig,
        connect_timeout: Duration,
    ) -> Result<Self, String> {
        let files = (url.expose().scheme() == "https").then_some(files);
        let pems = files.as_ref().map(PemFiles::read).transpose()?;
        let state = Mutex::new(ClientState::new(&url, pems, connect_timeout)?);
        Ok(Self { url, connect_timeout, files, state })
    }

    /// Begins a POST request, after reading the PEM files again if that is due.
    pub fn post(&self) -> RequestBuilder {
        let mut state = self.state.lock();
        if let Some(files) = &self.files
            && state.read_at.elapsed() >= REREAD_INTERVAL
        {
            state.read_at = Instant::now();
            // Between the writes of a new certificate and of its key, the two do not fit.
            let problem = self.reread(files, &mut state).err();
            if let Some(error) = problem.as_ref().filter(|_| problem != state.problem) {
                warn!(error, "the handler's PEM files cannot be used; it keeps the earlier ones");
            }
            state.problem = problem;
        }
        state.connections.post(self.url.expose().clone())
    }

    fn reread(&self, files: &TlsConfig, state: &mut ClientState) -> Result<(), String> {
        let pems = PemFiles::read(files)?;
        if state.tls.as_ref().is_some_and(|(used, _)| *used != pems) {
            *state = ClientState::new(&self.url, Some(pems), self.connect_timeout)?;
            info!("the handler's PEM files have changed; new connections use them");
        }
        Ok(())
    }

    /// Returns why the endpoint cannot be reached, if that is what failed a request that began at
    /// `sent_at`. `None` means that the endpoint may have got the request.
    pub async fn why_unreachable(
        &self,
        error: &reqwest::Error,
        sent_at: Instant,
    ) -> Option<String> {
        if error.is_connect() || tls::is_refusal(error) {
            return Some(self.describe_error(error));
        }
        // An endpoint that refuses a handshake also resets the connection, and a request that is
        // being written may meet the reset first. A connection that only reads is sure to see why.
        let config = self.state.lock().tls.as_ref().map(|(_, config)| Arc::clone(config))?;
        // A later failure is not that of a handshake, and the extra handshake would not go through a proxy.
        if sent_at.elapsed() > self.connect_timeout || self.may_use_proxy() {
            return None;
        }
        let port = self.url.expose().port_or_known_default()?;
        let handshake = tls::handshake(config, self.url.host(), port);
        let cause = timeout(HANDSHAKE_TIMEOUT, handshake).await.ok()?.err()?;
        tls::is_refusal(&cause).then(|| self.describe_error(&cause))
    }

    fn may_use_proxy(&self) -> bool {
        !is_loopback(self.url.host())
            && PROXY_VARIABLES.iter().any(|name| std::env::var_os(name).is_some())
    }

    /// Describes an error, naming the endpoint only by its origin, because a webhook's path is
    /// often its secret. The caller must remove the URL from `cause`.
    pub fn describe_error(&self, cause: &dyn std::error::Error) -> String {
        let origin = self.url.expose().origin().ascii_serialization();
        format!("POST to {origin}: {}", with_causes(cause))
    }
}

impl ClientState {
    fn new(
        url: &SecretUrl,
        pems: Option<PemFiles>,
        connect_timeout: Duration,
    ) -> Result<Self, String> {
        let mut builder = reqwest::Client::builder()
            .user_agent(concat!("leasehold/", env!("CARGO_PKG_VERSION")))
            .redirect(redirect::Policy::none())
            .http1_title_case_headers()
            .connect_timeout(connect_timeout)
            .pool_idle_timeout(IDLE_TIMEOUT);
        if is_loopback(url.host()) {
            builder = builder.no_proxy();
        }
        let mut config = pems.as_ref().map(PemFiles::client_config).transpose()?;
        builder = match &mut config {
            Some(config) => {
                config.alpn_protocols = vec![b"http/1.1".into()];
                builder.tls_backend_preconfigured(config.clone())
            }
            // Plain HTTP must work in an image that has no root certificates.
            None => builder.tls_certs_only([]),
        };
        Ok(Self {
            connections: builder
                .build()
                .map_err(|cause| format!("cannot set up TLS: {}", with_causes(&cause)))?,
            tls: pems.zip(config.map(Arc::new)),
            read_at: Instant::now(),
            problem: None,
        })
    }
}

fn is_loopback(host: &str) -> bool {
    let is_local = |address: IpAddr| address.is_loopback() || address.is_unspecified();
    host == "localhost" || host.parse().is_ok_and(is_local)
}
