//! Checking RabbitMQ.

use std::time::Duration;

use futures_util::future::try_join_all;

use super::finding::Severity::{Note, Problem, Warning};
use super::finding::{Finding, is_before, run};
use super::permissions;
use super::queues::{DeadLetterTarget, Family};
use super::side_queues::{SideQueues, retried_in, without_delay_queues};
use crate::broker::{
    BrokerError, Declaration, Inspector, PROBED_DELIVERIES, PROBED_LENGTH, Permission, Policies,
    delay_queue_names,
};
use crate::config::{Config, JobConfig, Period};

const SUBJECT: &str = "RabbitMQ";
/// The first with quorum queues that expire messages and dead-letter them at least once.
const OLDEST: (u32, u32) = (3, 10);
const QUEUES_PER_PROBE: usize = 2;

/// Checks that add to `findings`, so that those made before an error are kept.
struct Checks<'a> {
    inspector: &'a Inspector,
    config: &'a Config,
    findings: Vec<Finding>,
}

/// With `probe_for` it also publishes, and declares and deletes queues of its own.
pub(super) async fn check(
    config: &Config,
    probe_for: Option<Duration>,
) -> Result<Vec<Finding>, BrokerError> {
    let inspector = Inspector::connect(config).await?;
    let mut checks = Checks { inspector: &inspector, config, findings: Vec::new() };
    let checked = checks.run(probe_for).await;
    let mut findings = checks.findings;
    findings.extend(
        checked
            .err()
            .map(|error| Finding::new(Problem, SUBJECT, format!("the checks stopped: {error}"))),
    );
    inspector.close().await;
    Ok(findings)
}

pub(super) fn unreachable(error: &BrokerError) -> Finding {
    Finding::new(Problem, SUBJECT, error)
        .fix("check amqp.url, its login and its vhost, and that the broker runs")
}

/// The longest that a job waits in the delay queues by its own config.
fn longest_delay(job: &JobConfig) -> Duration {
    let retry = job.retry;
    let doubled =
        retry.delay.saturating_mul(2_u32.saturating_pow(retry.attempts.saturating_sub(2)));
    doubled.min(*retry.max_delay.max(retry.delay))
}

impl Checks<'_> {
    async fn run(&mut self, probe_for: Option<Duration>) -> Result<(), BrokerError> {
        let (inspector, config) = (self.inspector, self.config);
        if let Some(version) = inspector.version().filter(|version| is_before(version, OLDEST)) {
            let what =
                format!("it is version {version}, whose queues cannot hold a delayed job safely");
            self.findings
                .push(Finding::new(Problem, SUBJECT, what).fix("upgrade to 3.10 or later"));
            return Ok(());
        }
        // The broker logs the try for "configure" as an error even where it is allowed.
        let tried = [Permission::Configure, Permission::Write, Permission::Read];
        let lacking =
            permissions::check(inspector, config, &tried[usize::from(probe_for.is_none())..])
                .await?;
        let is_permitted = lacking.is_empty();
        self.findings.extend(lacking);

        let policies = inspector.policies().await.unwrap_or_else(|error| {
            let fix = "check amqp.management_url; its user needs the tag `management`";
            self.findings.push(Finding::new(Problem, SUBJECT, error).fix(fix));
            None
        });
        let (vhost, mut declarations) = (inspector.vhost(), Vec::new());
        for (name, queue) in config.work_queues() {
            declarations.push((name, queue, inspector.declarations(name, queue).await?));
        }
        let policies: Option<&Policies> = policies.as_ref();
        let families: Vec<_> = (declarations.iter())
            .map(|(name, config, [work, dead])| Family {
                vhost: &vhost,
                name,
                config,
                work,
                dead,
                policies,
            })
            .collect();
        for family in &families {
            self.findings.extend(family.findings());
            if family.config.is_sequenced() {
                let is_old = inspector.version().is_some_and(|version| is_before(version, (4, 0)));
                self.findings.extend(family.order_findings(!is_old));
            }
            self.check_ack_timeout(family.name, family.work);
            self.check_dead_letter_target(family).await?;
        }

        let Some(wait) = probe_for else { return Ok(()) };
        self.check_sources().await?;
        let can_publish = self.check_publishing().await?;
        let room = if is_permitted { self.check_room().await? } else { 0 };
        if policies.is_none() {
            self.probe_policies(&families, wait, if can_publish { room } else { 0 }).await?;
        }
        Ok(())
    }

    async fn check_dead_letter_target(&mut self, family: &Family<'_>) -> Result<(), BrokerError> {
        let (kind, name, found) = match &family.foreign_dead_letter_target() {
            None => return Ok(()),
            Some(DeadLetterTarget::Exchange(name)) => {
                ("exchange", name.clone(), self.inspector.has_exchange(name).await)
            }
            Some(DeadLetterTarget::Queue(name)) => {
                ("queue", name.clone(), self.inspector.has_queue(name).await)
            }
        };
        match found {
            Ok(false) => {
                let what = format!(
                    "it dead-letters to the {kind} {name:?}, which does not exist, so RabbitMQ \
                     can drop a job that it takes out of the queue"
                );
                let fix = format!("declare that {kind}");
                self.findings.push(Finding::of_queue(Problem, family.name, what).fix(fix));
            }
            Err(error) if !error.is_access_refused() => return Err(error),
            Ok(true) | Err(_) => {}
        }
        Ok(())
    }

    fn check_ack_timeout(&mut self, queue: &str, declaration: &Declaration) {
        let longest =
            self.config.jobs_of(queue).map(|(_, job)| *job.timeout).max().unwrap_or_default();
        // From 4.3 a consumer lifts the timeout for itself; from 3.12 a queue's argument does.
        let lifted_from = if declaration.is_ours { (3, 12) } else { (4, 3) };
        let is_lifted =
            self.inspector.version().is_some_and(|version| !is_before(version, lifted_from));
        if longest > self.config.amqp.ack_timeout.mul_f64(0.8) && !is_lifted {
            let needed = (2 * longest).as_millis();
            let what =
                "a job's timeout is close to amqp.ack_timeout, when the broker takes the job back";
            let now = format!("application:set_env(rabbit, consumer_timeout, {needed}).");
            let fix = format!(
                "put `consumer_timeout = {needed}` in rabbitmq.conf and set amqp.ack_timeout to match; \
                 until the next restart, {}",
                run(&["rabbitmqctl", "eval", &now])
            );
            self.findings.push(Finding::of_queue(Problem, queue, what).fix(fix));
        }
    }

    /// Whether what others have to declare is there.
    async fn check_sources(&mut self) -> Result<(), BrokerError> {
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

    /// Returns whether small messages can be published.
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
                let fix = format!(
                    "free memory or disk; to see which, {}",
                    run(&["rabbitmq-diagnostics", "alarms"])
                );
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

    /// Returns for how many more queues there is room at least.
    async fn check_room(&mut self) -> Result<usize, BrokerError> {
        let (mut missing, mut for_probes) = (0, 0);
        for (queue, settings) in self.config.work_queues() {
            let longest = self.config.jobs_of(queue).map(|(_, job)| longest_delay(job)).max();
            let delays =
                delay_queue_names(&retried_in(queue, settings), longest.unwrap_or_default());
            for name in without_delay_queues(queue, settings).into_iter().chain(delays) {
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
            let lift = run(&[
                "rabbitmqctl",
                "set_vhost_limits",
                "-p",
                &self.inspector.vhost(),
                r#"{"max-queues":-1}"#,
            ]);
            let fix = format!(
                "raise max-queues by {}; to lift all of the vhost's limits, {lift}",
                missing - room
            );
            self.findings.push(Finding::new(Problem, SUBJECT, what).fix(fix));
        }
        Ok(room)
    }

    async fn probe_policies(
        &mut self,
        families: &[Family<'_>],
        wait: Duration,
        room: usize,
    ) -> Result<(), BrokerError> {
        let exact = "set amqp.management_url to have the policies read";
        let targets: Vec<_> = (families.iter())
            .flat_map(|family| family.side_queues().into_iter().map(move |side| (family, side)))
            .collect();
        if room < targets.len() * QUEUES_PER_PROBE {
            let what =
                "its policies were not probed, as that takes declaring queues and publishing";
            self.findings.push(Finding::new(Warning, SUBJECT, what).fix(exact));
            return Ok(());
        }
        let probes =
            targets.iter().map(|(_, side)| self.inspector.probe_policies(&side.probe_name, wait));
        for ((family, side), effects) in targets.iter().zip(try_join_all(probes).await?) {
            self.findings.extend(family.probe_findings(side, &effects));
        }
        let what = format!(
            "its policies were only probed, on the queues beside each work queue. That misses a pattern \
             for an exact name, a message-ttl or expires that takes over {} to act, a delivery-limit \
             from {PROBED_DELIVERIES} and a max-length from {PROBED_LENGTH}",
            Period(wait)
        );
        self.findings.push(Finding::new(Note, SUBJECT, what).fix(exact));
        Ok(())
    }
}
