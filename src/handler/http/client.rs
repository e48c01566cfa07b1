//! The connections to one endpoint, made with what its PEM files hold now.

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
use crate::error_text::with_causes;
use crate::tls::Pems;

/// Below the 5 s after which Node, uvicorn and Apache close an idle connection: a request that
/// crosses such a close fails, and spends an attempt.
const IDLE_TIMEOUT: Duration = Duration::from_secs(4);
/// The PEM files are read at most this often.
const REREAD: Duration = Duration::from_secs(1);
/// How long a handshake that is made only to see it refused is waited on.
const REFUSAL_WAIT: Duration = Duration::from_secs(1);
const PROXY_VARIABLES: [&str; 4] = ["HTTPS_PROXY", "https_proxy", "ALL_PROXY", "all_proxy"];

pub(super) struct Client {
    url: SecretUrl,
    connect_timeout: Duration,
    /// Set for an https URL.
    files: Option<TlsConfig>,
    current: Mutex<Current>,
}

struct Current {
    connections: reqwest::Client,
    tls: Option<(Pems, Arc<ClientConfig>)>,
    read_at: Instant,
    /// Why the files could not be used when they were last read.
    problem: Option<String>,
}

impl Client {
    pub fn new(
        url: SecretUrl,
        files: TlsConfig,
        connect_timeout: Duration,
    ) -> Result<Self, String> {
        let files = (url.expose().scheme() == "https").then_some(files);
        let pems = files.as_ref().map(Pems::read).transpose()?;
        let current = Mutex::new(Current::new(&url, pems, connect_timeout)?);
        Ok(Self { url, connect_timeout, files, current })
    }

    pub fn post(&self) -> RequestBuilder {
        let mut current = self.current.lock();
        if let Some(files) = &self.files
            && current.read_at.elapsed() >= REREAD
        {
            current.read_at = Instant::now();
            // Between the writes of a new certificate and of its key, the two do not fit.
            let problem = self.reread(files, &mut current).err();
            if let Some(error) = problem.as_ref().filter(|_| problem != current.problem) {
                warn!(error, "the handler's PEM files cannot be used; it keeps the earlier ones");
            }
            current.problem = problem;
        }
        current.connections.post(self.url.expose().clone())
    }

    fn reread(&self, files: &TlsConfig, current: &mut Current) -> Result<(), String> {
        let pems = Pems::read(files)?;
        if current.tls.as_ref().is_some_and(|(used, _)| *used != pems) {
            *current = Current::new(&self.url, Some(pems), self.connect_timeout)?;
            info!("the handler's PEM files have changed; new connections use them");
        }
        Ok(())
    }

    /// Why the endpoint cannot be reached, if that is what failed a request that began at `sent`.
    pub async fn why_unreachable(&self, error: &reqwest::Error, sent: Instant) -> Option<String> {
        if error.is_connect() || tls::is_refusal(error) {
            return Some(self.explain(error));
        }
        // An endpoint that refuses a handshake also resets the connection, and a request that is
        // being written may meet the reset first. A connection that only reads is sure to see why.
        let config = self.current.lock().tls.as_ref().map(|(_, config)| Arc::clone(config))?;
        if sent.elapsed() > self.connect_timeout || self.may_use_proxy() {
            return None;
        }
        let port = self.url.expose().port_or_known_default()?;
        let failure = timeout(REFUSAL_WAIT, tls::handshake(config, self.url.host(), port));
        failure
            .await
            .ok()?
            .err()
            .filter(|cause| tls::is_refusal(cause))
            .map(|cause| self.explain(&cause))
    }

    fn may_use_proxy(&self) -> bool {
        !is_loopback(self.url.host())
            && PROXY_VARIABLES.iter().any(|name| std::env::var_os(name).is_some())
    }

    /// Names the endpoint by its origin alone: a webhook's path is often its secret. So `cause`
    /// must be without its URL.
    pub fn explain(&self, cause: &dyn std::error::Error) -> String {
        let origin = self.url.expose().origin().ascii_serialization();
        format!("POST to {origin}: {}", with_causes(cause))
    }
}

impl Current {
    fn new(url: &SecretUrl, pems: Option<Pems>, connect_timeout: Duration) -> Result<Self, String> {
        let mut builder = reqwest::Client::builder()
            .user_agent(concat!("leasehold/", env!("CARGO_PKG_VERSION")))
            .redirect(redirect::Policy::none())
            .http1_title_case_headers()
            .connect_timeout(connect_timeout)
            .pool_idle_timeout(IDLE_TIMEOUT);
        if is_loopback(url.host()) {
            builder = builder.no_proxy();
        }
        let mut config = pems.as_ref().map(Pems::client_config).transpose()?;
        config.iter_mut().for_each(|config| config.alpn_protocols = vec![b"http/1.1".into()]);
        builder = match &config {
            Some(config) => builder.tls_backend_preconfigured(config.clone()),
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
    host == "localhost"
        || host
            .parse()
            .is_ok_and(|address: IpAddr| address.is_loopback() || address.is_unspecified())
}
