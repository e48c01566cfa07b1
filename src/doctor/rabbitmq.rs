//! Checks RabbitMQ: its version and limits, our user's permissions, and each work queue.

use std::time::Duration;

use futures_util::future::try_join_all;

use super::finding::Severity::{Note, Problem, Warning};
use super::finding::{Finding, command_fix, is_before};
use super::permissions;
use super::side_queues::{SideQueues, non_delay_queue_names, retry_queue};
use super::work_queue::WorkQueueSetup;
use crate::broker::{
    BrokerError, Inspector, PROBED_DELIVERIES, PROBED_LENGTH, Permission, dead_queue_name,
    delay_queue_names,
};
use crate::config::{Config, JobConfig, Period};

const SUBJECT: &str = "RabbitMQ";
/// The first version with quorum queues that expire messages and dead-letter them at least once.
const MIN_VERSION: (u32, u32) = (3, 10);
/// A probe declares the queue that it watches, and one that receives that queue's dead letters.
const QUEUES_PER_PROBE: usize = 2;

/// One run of the checks. Each check adds to `findings`, so that those made before an error are
/// kept.
struct RabbitMqChecks<'a> {
    inspector: &'a Inspector,
    config: &'a Config,
    findings: Vec<Finding>,
}

/// Runs the checks, and fails only if it cannot connect. With `probe_for`, the checks also publish,
/// and declare and delete queues of their own. It is how long a probe waits for a policy to act.
pub(super) async fn check(
    config: &Config,
    probe_for: Option<Duration>,
) -> Result<Vec<Finding>, BrokerError> {
    let inspector = Inspector::connect(config).await?;
    let mut checks = RabbitMqChecks { inspector: &inspector, config, findings: Vec::new() };
    let checked = checks.run(probe_for).await;
    let mut findings = checks.findings;
    if let Err(error) = checked {
        findings.push(Finding::new(Problem, SUBJECT, format!("the checks stopped: {error}")));
    }
    inspector.close().await;
    Ok(findings)
}

pub(super) fn unreachable(error: &BrokerError) -> Finding {
    Finding::new(Problem, SUBJECT, error)
        .fix("check amqp.url, its login and its vhost, and that the broker runs")
}

/// Returns the longest that a job waits in the delay queues by its own config.
fn longest_delay(job: &JobConfig) -> Duration {
    let retry = job.retry;
    // The delay doubles with each retry after the first, and there is one retry fewer than attempts.
    let doubled =
        retry.delay.saturating_mul(2_u32.saturating_pow(retry.attempts.saturating_sub(2)));
    doubled.min(*retry.max_delay.max(retry.delay))
}

impl RabbitMqChecks<'_> {
    async fn run(&mut self, probe_for: Option<Duration>) -> Result<(), BrokerError> {
        let (inspector, config) = (self.inspector, self.config);
        if let Some(version) = inspector.version().filter(|version| is_before(version, MIN_VERSION))
        {
            let what =
                format!("it is version {version}, whose queues cannot hold a delayed job safely");
            self.findings
                .push(Finding::new(Problem, SUBJECT, what).fix("upgrade to 3.10 or later"));
            return Ok(());
        }
        // The broker logs a test of "configure" as an error even where it is allowed, so that test is left
        // out of the checks at a daemon's start, which have no `probe_for`.
        let tried: &[Permission] = match probe_for {
            Some(_) => &[Permission::Configure, Permission::Write, Permission::Read],
            None => &[Permission::Write, Permission::Read],
        };
        let lacking = permissions::check(inspector, config, tried).await?;
        let is_permitted = lacking.is_empty();
        self.findings.extend(lacking);

        let policies = inspector.policies().await.unwrap_or_else(|error| {
            let fix = "check amqp.management_url; its user needs the tag `management`";
            self.findings.push(Finding::new(Problem, SUBJECT, error).fix(fix));
            None
        });
        let (vhost, policies) = (&inspector.vhost(), policies.as_ref());
        let mut setups = Vec::new();
        for (name, config) in config.work_queues() {
            let [work, dead] = inspector.declarations(name, config).await?;
            setups.push(WorkQueueSetup { vhost, name, config, work, dead, policies });
        }
        for setup in &setups {
            self.findings.extend(setup.findings());
            if setup.config.is_sequenced() {
                let is_old = inspector.version().is_some_and(|version| is_before(version, (4, 0)));
                let has_default_delivery_limit = !is_old;
                self.findings.extend(setup.order_findings(has_default_delivery_limit));
            }
            self.check_ack_timeout(setup);
            self.check_dead_letter_target(setup).await?;
        }

        let Some(wait) = probe_for else { return Ok(()) };
        self.check_external_declarations().await?;
        let can_publish = self.check_publishing().await?;
        let room = if is_permitted { self.check_queue_limit().await? } else { 0 };
        if policies.is_none() {
            self.probe_policies(&setups, wait, if can_publish { room } else { 0 }).await?;
        }
        Ok(())
    }

    /// Checks that what the work queue dead-letters to exists, if that is not our own dead-letter queue.
    async fn check_dead_letter_target(
        &mut self,
        setup: &WorkQueueSetup<'_>,
    ) -> Result<(), BrokerError> {
        let settings = setup.work_queue().settings_in_effect();
        let text = |key| settings.get(key)?.as_str();
        // The exchange with no name routes a message to the queue that its routing key names.
        let (kind, name, found) =
            match (text("dead-letter-exchange"), text("dead-letter-routing-key")) {
                (Some(""), Some(queue)) if queue != dead_queue_name(setup.name) => {
                    ("queue", queue, self.inspector.has_queue(queue).await)
                }
                (Some("") | None, _) => return Ok(()),
                (Some(name), _) => ("exchange", name, self.inspector.has_exchange(name).await),
            };
        match found {
            Ok(false) => {
                let what = format!(
                    "it dead-letters to the {kind} {name:?}, which does not exist, so RabbitMQ \
                     can drop a job that it takes out of the queue"
                );
                let fix = format!("declare that {kind}");
                self.findings.push(Finding::of_queue(Problem, setup.name, what).fix(fix));
            }
            Err(error) if !error.is_access_refused() => return Err(error),
            Ok(true) | Err(_) => {}
        }
        Ok(())
    }

    /// Checks that the broker will not take a message back while its job may still be running.
    fn check_ack_timeout(&mut self, WorkQueueSetup { name, work, .. }: &WorkQueueSetup) {
        let longest =
            self.config.jobs_of(name).map(|(_, job)| *job.timeout).max().unwrap_or_default();
        // From 4.3 a consumer lifts the timeout for itself; from 3.12 an argument of our queues does.
        let lifted_from = if work.is_ours { (3, 12) } else { (4, 3) };
        let is_lifted =
            self.inspector.version().is_some_and(|version| !is_before(version, lifted_from));
        if longest > self.config.amqp.ack_timeout.mul_f64(0.8) && !is_lifted {
            let needed = (2 * longest).as_millis();
            let what =
                "a job's timeout is close to amqp.ack_timeout, when the broker takes the job back";
            let set_now = format!("application:set_env(rabbit, consumer_timeout, {needed}).");
            let fix = format!(
                "put `consumer_timeout = {needed}` in rabbitmq.conf and set amqp.ack_timeout to match; \
                 until the next restart, {}",
                command_fix(&["rabbitmqctl", "eval", &set_now])
            );
            self.findings.push(Finding::of_queue(Problem, name, what).fix(fix));
        }
    }

    /// Checks that the queues and exchanges which others have to declare exist.
    async fn check_external_declarations(&mut self) -> Result<(), BrokerError> {
        for (name, queue) in self.config.work_queues() {
            if !queue.declare && !self.inspector.has_queue(name).await? {
                let what = BrokerError::Undeclared(name.clone());
                let fix = "have its owner declare it, or leave out `declare = false`";
                self.findings.push(Finding::of_queue(Problem, name, what).fix(fix));
            }
            for exchange in queue.bindings.iter().map(|binding| &binding.exchange) {
                if !self.inspector.has_exchange(exchange).await? {
                    let what = format!("it is not consumed until the exchange {exchange:?} exists");
                    let fix = "declare the exchange, or correct the queue's `bindings`";
                    self.findings.push(Finding::of_queue(Problem, name, what).fix(fix));
                }
            }
            for exchange in self.config.jobs_of(name).flat_map(|(_, job)| job.publish_to.iter()) {
                if !self.inspector.has_exchange(exchange).await? {
                    let what =
                        format!("jobs that publish to {exchange:?} are held until it exists");
                    let fix = "declare the exchange, or correct the job's `publish_to`";
                    self.findings.push(Finding::of_queue(Problem, name, what).fix(fix));
                }
            }
        }
        Ok(())
    }

    /// Checks that a message of `bounds.body` can be published. Returns whether small messages can be.
    async fn check_publishing(&mut self) -> Result<bool, BrokerError> {
        let body = self.config.bounds.body;
        let (finding, can_publish) = match self.inspector.try_publishing(body.0).await {
            Ok(()) => return Ok(true),
            Err(BrokerError::TooLarge { limit, .. }) => {
                let what = format!(
                    "its max_message_size is {limit} bytes and bounds.body is {body}, so a job can \
                     commit a follow-up that cannot be published"
                );
                let fix = format!(
                    "set bounds.body to {limit}, or put `max_message_size = {}` in rabbitmq.conf",
                    body.0
                );
                (Finding::new(Problem, SUBJECT, what).fix(fix), true)
            }
            Err(BrokerError::Blocked) => {
                let what =
                    "an alarm blocks publishers, so no job can be retried or send a follow-up";
                let fix = "free memory or disk; to see which, run: rabbitmq-diagnostics alarms";
                (Finding::new(Problem, SUBJECT, what).fix(fix), false)
            }
            Err(error) if error.is_access_refused() => {
                (permissions::cannot_publish(self.inspector, self.config), false)
            }
            Err(error) => return Err(error),
        };
        self.findings.push(finding);
        Ok(can_publish)
    }

    /// Checks that the vhost's limit on queues leaves room for ours. Returns how many more queues
    /// can be declared, at least.
    async fn check_queue_limit(&mut self) -> Result<usize, BrokerError> {
        let (mut missing, mut for_probes) = (0, 0);
        for (queue, settings) in self.config.work_queues() {
            let longest = self.config.jobs_of(queue).map(|(_, job)| longest_delay(job)).max();
            let delays =
                delay_queue_names(&retry_queue(queue, settings), longest.unwrap_or_default());
            for name in non_delay_queue_names(queue, settings).into_iter().chain(delays) {
                missing += usize::from(!self.inspector.has_queue(&name).await?);
            }
            for_probes += SideQueues::of(queue, settings).len() * QUEUES_PER_PROBE;
        }
        let Some((first, _)) = self.config.work_queues().next() else { return Ok(0) };
        let room = self.inspector.room_for_queues(first, missing.max(for_probes)).await?;
        if room < missing {
            let what = format!(
                "its limit on queues leaves room for {room} more, and the jobs' queues, dead letters \
                 and retries need {missing} more"
            );
            let vhost = self.inspector.vhost();
            let no_limit = r#"{"max-queues":-1}"#;
            let lift = command_fix(&["rabbitmqctl", "set_vhost_limits", "-p", &vhost, no_limit]);
            let fix = format!(
                "raise max-queues by {}; to lift all of the vhost's limits, {lift}",
                missing - room
            );
            self.findings.push(Finding::new(Problem, SUBJECT, what).fix(fix));
        }
        Ok(room)
    }

    /// Probes the policies on each work queue's side queues, if there is `room` for the probes' queues.
    async fn probe_policies(
        &mut self,
        setups: &[WorkQueueSetup<'_>],
        wait: Duration,
        room: usize,
    ) -> Result<(), BrokerError> {
        let fix = "set amqp.management_url to have the policies read";
        let targets: Vec<_> = (setups.iter())
            .flat_map(|setup| setup.side_queues().into_iter().map(move |side| (setup, side)))
            .collect();
        if room < targets.len() * QUEUES_PER_PROBE {
            let what =
                "its policies were not probed, as that takes declaring queues and publishing";
            self.findings.push(Finding::new(Warning, SUBJECT, what).fix(fix));
            return Ok(());
        }
        let probes = targets
            .iter()
            .map(|(_, side)| self.inspector.probe_policies(&side.probe_queue_name, wait));
        for ((setup, side), effects) in targets.iter().zip(try_join_all(probes).await?) {
            self.findings.extend(setup.probe_findings(side, &effects));
        }
        let what = format!(
            "its policies were only probed, on the queues beside each work queue. That misses a pattern \
             for an exact name, a message-ttl or expires that takes over {} to act, a delivery-limit \
             from {PROBED_DELIVERIES} and a max-length from {PROBED_LENGTH}",
            Period(wait)
        );
        self.findings.push(Finding::new(Note, SUBJECT, what).fix(fix));
        Ok(())
    }
}
