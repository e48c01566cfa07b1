//! Reading the vhost's policies from the management API, and working out which apply to a queue.

use std::error::Error;
use std::iter::successors;

use fancy_regex::Regex;
use reqwest::{Certificate, Client, Identity, redirect};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::broker::error::{BrokerError, RESPONSE_TIMEOUT};
use crate::config::{AmqpConfig, SecretUrl};

type Cause = Box<dyn Error + Send + Sync>;

// RabbitMQ ignores a whole policy if it has one key that the queue's type does not support.
const ONLY_FOR_STREAMS: &[&str] =
    &["max-age", "stream-max-segment-size-bytes", "initial-cluster-size"];
const NOT_FOR_QUORUM: &[&str] = &[
    "max-priority",
    "queue-mode",
    "queue-master-locator",
    "ha-mode",
    "ha-params",
    "ha-sync-mode",
    "ha-promote-on-shutdown",
    "ha-promote-on-failure",
];
const NOT_FOR_CLASSIC: &[&str] = &[
    "delivery-limit",
    "dead-letter-strategy",
    "max-in-memory-length",
    "max-in-memory-bytes",
    "target-group-size",
];

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) struct Policy {
    pub name: String,
    pub pattern: String,
    pub apply_to: String,
    pub priority: i64,
    pub definition: Map<String, Value>,
    /// Whether this is an operator policy, which applies in addition to an ordinary one.
    #[serde(skip)]
    pub is_operator_policy: bool,
}

impl Policy {
    fn supports_queue_kind(&self, kind: &str) -> bool {
        let unsupported = match kind {
            "quorum" => [NOT_FOR_QUORUM, ONLY_FOR_STREAMS].concat(),
            "classic" => [NOT_FOR_CLASSIC, ONLY_FOR_STREAMS].concat(),
            _ => Vec::new(),
        };
        let is_unsupported = unsupported.iter().any(|key| self.definition.contains_key(*key));
        let is_for_kind = self.apply_to.strip_suffix("_queues") == Some(kind);
        (is_for_kind || matches!(self.apply_to.as_str(), "all" | "queues")) && !is_unsupported
    }
}

#[derive(Default)]
pub(crate) struct Policies(Vec<(Regex, Policy)>);

impl Policies {
    pub fn new(policies: Vec<Policy>) -> Result<Self, BrokerError> {
        let compile = |policy: Policy| match Regex::new(&without_quoting(&policy.pattern)) {
            Ok(pattern) => Ok((pattern, policy)),
            Err(cause) => Err(BrokerError::Management(format!(
                "leasehold does not understand the pattern of {:?}: {cause}",
                policy.name
            ))),
        };
        policies.into_iter().map(compile).collect::<Result<_, _>>().map(Self)
    }

    /// Fetches the policies. The result is `None` if the config has no `management_url`.
    pub(in crate::broker) async fn read(config: &AmqpConfig) -> Result<Option<Self>, BrokerError> {
        let Some(url) = &config.management_url else { return Ok(None) };
        let policies = fetch(config, url).await.map_err(|cause| {
            let causes = successors(Some(&*cause as &dyn Error), |&cause| cause.source());
            let innermost = causes.last().map(ToString::to_string).unwrap_or_default();
            BrokerError::Management(format!("{url}: {innermost}"))
        })?;
        Self::new(policies).map(Some)
    }

    /// Returns the policy and the operator policy of the highest priority that match a queue of
    /// this kind. The broker picks any one of those that tie, so all of them are returned.
    pub fn applying_to(&self, queue: &str, kind: &str) -> Vec<&Policy> {
        let mut matching = Vec::new();
        for (pattern, policy) in &self.0 {
            if policy.supports_queue_kind(kind) && pattern.is_match(queue).unwrap_or(true) {
                matching.push(policy);
            }
        }
        let is_beaten = |policy: &Policy| {
            let mut rivals = matching
                .iter()
                .filter(|other| other.is_operator_policy == policy.is_operator_policy);
            rivals.any(|other| other.priority > policy.priority)
        };
        matching.iter().copied().filter(|policy| !is_beaten(policy)).collect()
    }

    /// The lowest number that the policies give `key` for a quorum queue. A negative number means
    /// "no limit", and is ignored.
    pub(in crate::broker) fn lowest(&self, queue: &str, key: &str) -> Option<u64> {
        let policies = self.applying_to(queue, "quorum").into_iter();
        policies.filter_map(|policy| policy.definition.get(key)?.as_u64()).min()
    }
}

/// The broker's patterns may quote text between `\Q` and `\E`, which `fancy_regex` does not know.
fn without_quoting(pattern: &str) -> String {
    let Some((before, rest)) = pattern.split_once(r"\Q") else { return pattern.to_owned() };
    let (quoted, after) = rest.split_once(r"\E").unwrap_or((rest, ""));
    format!("{before}{}{}", fancy_regex::escape(quoted), without_quoting(after))
}

async fn fetch(config: &AmqpConfig, base: &SecretUrl) -> Result<Vec<Policy>, Cause> {
    let amqp = config.url.first().ok_or("amqp.url is empty")?;
    let (user, password) = match base.username() {
        Some(user) => (Some(user), base.password()),
        None => (amqp.username(), config.read_password()?.or_else(|| amqp.password())),
    };
    // The defaults are the same as for an AMQP URL with no login.
    let user = user.as_deref().unwrap_or("guest");
    let password = password.as_ref().map_or("guest", |password| password.expose());
    let vhost = Some(amqp.path()).filter(|vhost| !vhost.is_empty());

    let client = client(config, base)?;
    let mut all = Vec::new();
    for (list, is_operator_policy) in [("policies", false), ("operator-policies", true)] {
        let mut url = base.expose().clone();
        let _ = (url.set_username(""), url.set_password(None));
        let path = ["api", list, vhost.as_deref().unwrap_or("/")];
        url.path_segments_mut().map_err(|()| "it has no path")?.pop_if_empty().extend(path);
        let request = client.get(url).basic_auth(user, Some(password));
        let response = request.send().await.map_err(reqwest::Error::without_url)?;
        if !response.status().is_success() {
            return Err(format!("it answers {} to the user {user:?}", response.status()).into());
        }
        let body = response.bytes().await.map_err(reqwest::Error::without_url)?;
        let policies: Vec<Policy> = serde_json::from_slice(&body)?;
        all.extend(policies.into_iter().map(|policy| Policy { is_operator_policy, ..policy }));
    }
    Ok(all)
}

/// Builds an HTTP client that connects as AMQP does: through no proxy, with the certificates of `amqp.tls`.
fn client(config: &AmqpConfig, base: &SecretUrl) -> Result<Client, Cause> {
    let mut client =
        Client::builder().no_proxy().redirect(redirect::Policy::none()).timeout(RESPONSE_TIMEOUT);
    if base.expose().scheme() == "http" {
        // Plain HTTP must work in an image that has no root certificates.
        return Ok(client.tls_certs_only([]).build()?);
    }
    if let Some(ca) = config.tls.read_ca()? {
        client = client.tls_certs_merge(Certificate::from_pem_bundle(ca.as_bytes())?);
    }
    if let Some((cert, key)) = config.tls.read_identity()? {
        client = client.identity(Identity::from_pem(format!("{cert}\n{key}").as_bytes())?);
    }
    Ok(client.build()?)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_highest_policy_that_suits_the_queue_applies_beside_the_operators() {
        let policy = |name: &str, pattern: &str, apply_to: &str, priority, key: &str| Policy {
            name: name.to_owned(),
            pattern: pattern.to_owned(),
            apply_to: apply_to.to_owned(),
            priority,
            definition: Map::from_iter([(key.to_owned(), json!(1))]),
            is_operator_policy: name == "operator",
        };
        let policies = Policies::new(vec![
            policy("all", r"^(?!amq\.)", "all", 0, "expires"),
            policy("exact", r"^\Qa.b\E$", "quorum_queues", 1, "expires"),
            policy("mirrors", "", "queues", 2, "ha-mode"),
            policy("exchanges", "", "exchanges", 3, "alternate-exchange"),
            policy("operator", "^a", "queues", -1, "expires"),
        ])
        .unwrap();
        let names = |queue, kind| -> Vec<_> {
            policies.applying_to(queue, kind).iter().map(|policy| policy.name.as_str()).collect()
        };

        assert_eq!(names("a.b", "quorum"), ["exact", "operator"]);
        assert_eq!(names("axb", "quorum"), ["all", "operator"]);
        assert_eq!(names("amq.b", "quorum"), ["operator"]);
        assert_eq!(names("b", "classic"), ["mirrors"]);
    }
}
