//! The daemon, which starts the worker and the HTTP listeners, and handles signals and reloads.

mod reload;

use std::net::SocketAddr;

use axum::Router;
use futures_util::StreamExt;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook_tokio::Signals;
use tokio::net::TcpListener;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use tracing::{info, warn};

use crate::config::{Config, ConfigError};
use crate::error::Error;
use crate::handler::Handlers;
use crate::telemetry::Metrics;
use crate::worker::Worker;
use crate::{admin, doctor, tls};

/// A worker daemon, for a program that has its own `main` and Tokio runtime. It logs through
/// `tracing`, to whatever subscriber the program has set.
///
/// ```no_run
/// # async fn example() -> Result<(), leasehold::Error> {
/// use leasehold::{Config, Daemon, Done, Handlers, Job};
///
/// let handlers = Handlers::new().with("greet", |_: Job<String>| async { Ok(Done::new()) });
/// Daemon::new(Config::load("leasehold.toml")?).handlers(handlers).run().await
/// # }
/// ```
#[must_use]
pub struct Daemon {
    config: Config,
    handlers: Handlers,
}

/// What a signal, or the program around the daemon, can make the daemon do.
#[derive(Default)]
struct DrainAndReloadRequests {
    drain: CancellationToken,
    cut_drain_short: CancellationToken,
    reload: Notify,
}

impl Daemon {
    /// A daemon for the jobs of `config`.
    pub fn new(config: Config) -> Self {
        Self { config, handlers: Handlers::default() }
    }

    /// Sets the Rust handlers, for the jobs that have no `handler` in the config.
    pub fn handlers(self, handlers: Handlers) -> Self {
        Self { handlers, ..self }
    }

    /// Runs until SIGTERM or SIGINT, and then drains; a second signal cuts the drain short. SIGHUP
    /// reloads the config. It fails only if it cannot start or finds Redis's data in an unknown format,
    /// and never over a server that is down.
    pub async fn run(self) -> Result<(), Error> {
        // The signal handlers are installed before all else. A process with PID 1, as in a container, never
        // gets a signal for which it has no handler.
        let mut signals = Signals::new([SIGTERM, SIGINT, SIGHUP])
            .map_err(|cause| Error::other(format!("cannot handle signals: {cause}")))?;
        self.run_with_requests(async |requests| {
            while let Some(signal) = signals.next().await {
                match signal {
                    SIGHUP => requests.reload.notify_one(),
                    _ if requests.drain.is_cancelled() => requests.cut_drain_short.cancel(),
                    _ => requests.drain.cancel(),
                }
            }
        })
        .await
    }

    /// As [`run`](Self::run), but it drains when `shutdown` resolves, and handles no signals.
    pub async fn run_until(self, shutdown: impl Future<Output = ()>) -> Result<(), Error> {
        self.run_with_requests(async |requests| {
            shutdown.await;
            requests.drain.cancel();
        })
        .await
    }

    /// Starts the daemon, and runs `make_requests` beside it until the worker has drained.
    async fn run_with_requests(
        self,
        make_requests: impl AsyncFnOnce(&DrainAndReloadRequests),
    ) -> Result<(), Error> {
        tls::install_provider();
        let Self { config, handlers } = self;
        check_jobs(&config, &handlers)?;
        for warning in config.warnings() {
            warn!("{warning}");
        }
        let probes = listen("admin.listen", config.admin.listen).await?;
        let metrics = Metrics::new(&config).map_err(Error::other)?;
        let worker = Worker::new(config, &handlers, metrics)?;
        let _console = match worker.config().console.listen {
            Some(address) => {
                let router = admin::console::router(worker.clone())?;
                Some(serve(listen("console.listen", address).await?, router, "the console"))
            }
            None => None,
        };
        let _probes = serve(probes, admin::router(worker.clone()), "metrics and probes");
        let version = env!("CARGO_PKG_VERSION");
        info!(version, namespace = worker.config().namespace, "started");

        let requests = DrainAndReloadRequests::default();
        let mut format_check = Ok(());
        let background = async {
            let drain_on_incompatible_format = async {
                let Some(store) = worker.store() else { return };
                format_check = store.incompatible().await;
                requests.drain.cancel();
            };
            let log_findings =
                async { Box::pin(doctor::log_findings(&worker.config(), worker.store())).await };
            tokio::join!(
                make_requests(&requests),
                log_findings,
                drain_on_incompatible_format,
                reload::watch(&worker, &requests.reload)
            );
            std::future::pending().await
        };
        tokio::select! {
            () = worker.run(&requests.drain, &requests.cut_drain_short) => {}
            () = background => {}
        }
        Ok(format_check?)
    }
}

/// Checks that the config's jobs fit its schedules and the program's Rust handlers.
pub(crate) fn check_jobs(config: &Config, handlers: &Handlers) -> Result<(), ConfigError> {
    config.require_jobs()?;
    if let Some(name) = handlers.names().find(|name| !config.jobs.contains_key(*name)) {
        let why = "is missing, but the program has a handler for it";
        return Err(ConfigError::at(format!("jobs.{name}"), why));
    }
    crate::worker::check_schedules(config)?;
    config.jobs.iter().try_for_each(|(name, job)| handlers.check_batches(name, job))?;
    for (name, job) in &config.jobs {
        if job.handler.is_none() && handlers.names().all(|known| known != name) {
            let fix = r#"is missing; add one, as in { kind = "process", command = ["python3", "handler.py"] }, or use the program that has this job's Rust handler"#;
            return Err(ConfigError::at(format!("jobs.{name}.handler"), fix));
        }
    }
    Ok(())
}

async fn listen(key: &str, address: SocketAddr) -> Result<TcpListener, Error> {
    let failed =
        |cause| Error::other(format!("cannot listen on {address}: {cause}; choose another {key}"));
    TcpListener::bind(address).await.map_err(failed)
}

fn serve(
    listener: TcpListener,
    router: Router,
    what: &str,
) -> AbortOnDropHandle<std::io::Result<()>> {
    if let Ok(address) = listener.local_addr() {
        info!(%address, "serving {what}");
    }
    let service = router.into_make_service_with_connect_info::<SocketAddr>();
    AbortOnDropHandle::new(tokio::spawn(axum::serve(listener, service).into_future()))
}
