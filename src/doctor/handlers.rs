//! Checks that each job's handler can start. No job is run.

use std::time::Duration;

use futures_util::future::join_all;
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use super::finding::{Finding, Severity};
use crate::config::{Config, SecretUrl};
use crate::handler::{Handler, Handlers};

/// How long a child must stay alive, and how long an endpoint has to take a connection.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) async fn check(config: &Config, handlers: &Handlers) -> Vec<Finding> {
    let checks = config.jobs.keys().map(|name| find_problem(name, config, handlers));
    join_all(checks).await.into_iter().flatten().collect()
}

async fn find_problem(name: &str, config: &Config, handlers: &Handlers) -> Option<Finding> {
    let problem = |what: &str| Finding::new(Severity::Problem, &format!("job {name}"), what);
    let handler = match Handler::start(name, config, handlers) {
        Ok(handler) => handler,
        Err(error) => return Some(problem(&error.to_string())),
    };
    let settings = config.jobs.get(name)?.handler.as_ref()?;
    if let Some(url) = &settings.url {
        let cause = connect(url).await.err()?;
        let fix = format!("start the endpoint, or correct jobs.{name}.handler.url");
        return Some(problem(&format!("its endpoint {url} takes no connection: {cause}")).fix(fix));
    }
    // Only a `process` handler has a capacity, and only that kind has started child processes to watch.
    settings.capacity()?;
    let gone_down = async {
        while handler.is_up() {
            sleep(Duration::from_millis(20)).await;
        }
    };
    let has_ended = timeout(RESPONSE_TIMEOUT, gone_down).await.is_ok();
    handler.shut_down().await;
    let fix = format!("to see why, run: leasehold try {name} '{{}}'");
    has_ended.then(|| problem("its handler ends before it has read a job").fix(fix))
}

async fn connect(url: &SecretUrl) -> std::io::Result<TcpStream> {
    let port = url.expose().port_or_known_default().unwrap_or_default();
    timeout(RESPONSE_TIMEOUT, TcpStream::connect((url.host(), port))).await?
}
