//! The settings that say how a job's handler is called.

use std::collections::BTreeMap;
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::de::value::MapAccessDeserializer;
use serde::de::{self, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

use super::{Secret, SecretUrl, Size, TlsConfig};

/// What a job's `handler` key takes, as error messages say it.
pub(super) const HANDLER_CHOICES: &str = "a table of keys, or the name of one of the `handlers`";

#[derive(Clone, Serialize, JsonSchema)]
#[serde(untagged)]
pub(super) enum HandlerChoice {
    Named(String),
    Own(Box<HandlerConfig>),
}

// A derived `Deserialize` would report any mistake in the table only as "no variant matches".
impl<'de> Deserialize<'de> for HandlerChoice {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct NameOrTable;

        impl<'de> Visitor<'de> for NameOrTable {
            type Value = HandlerChoice;

            fn expecting(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                formatter.write_str(HANDLER_CHOICES)
            }

            fn visit_str<E: de::Error>(self, name: &str) -> Result<HandlerChoice, E> {
                Ok(HandlerChoice::Named(name.to_owned()))
            }

            fn visit_map<M: MapAccess<'de>>(self, keys: M) -> Result<HandlerChoice, M::Error> {
                Deserialize::deserialize(MapAccessDeserializer::new(keys)).map(HandlerChoice::Own)
            }
        }

        deserializer.deserialize_any(NameOrTable)
    }
}

// All kinds share one struct, because environment variables cannot override the fields of a tagged
// enum.
#[derive(Clone, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct HandlerConfig {
    pub kind: HandlerKind,
    /// process, exec: the program and its arguments. No shell is involved.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub command: Vec<String>,
    /// process, exec: further environment variables.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub env: BTreeMap<String, Secret>,
    /// process, exec: the working directory. By default, the daemon's.
    pub dir: Option<PathBuf>,
    /// process: how many children to keep. By default, 1.
    pub processes: Option<usize>,
    // `in_flight` and `max_jobs` count calls, so a whole batch counts as one job.
    /// process: how many jobs one child has at a time. By default, 1.
    pub in_flight: Option<usize>,
    /// process: a child is replaced after this many jobs. By default, never.
    pub max_jobs: Option<u64>,
    /// process: a child is replaced once it has more resident memory than this after a job. By default, never.
    pub max_memory: Option<Size>,
    /// process: which process is told of the jobs that leasehold ends. By default none, and for Celery "separate".
    pub monitor: Option<MonitorProcess>,
    /// exec, http: what the handler is sent. By default, "body".
    pub input: Option<HandlerInput>,
    /// exec, http: the exit codes (by default, 65) or statuses (none) that mean "do not retry".
    pub reject_on: Option<Vec<u16>>,
    /// exec, http: the exit codes or statuses that mean "run me later", at no attempt.
    pub defer_on: Option<Vec<u16>>,
    /// exec, http: those that mean "what I depend on is down": the job backs off, at no attempt.
    pub unavailable_on: Option<Vec<u16>>,
    /// http: where to POST.
    pub url: Option<SecretUrl>,
    /// http: further request headers.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub headers: BTreeMap<String, Secret>,
    /// http: a private CA and a client certificate.
    pub tls: Option<TlsConfig>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum HandlerKind {
    Process,
    Exec,
    Http,
}

/// `body` is the message's bytes, `job` is the job document, and `argument` (exec only) is the
/// body in base64 as the command's last argument.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(rename = "Input")]
pub(crate) enum HandlerInput {
    #[default]
    Body,
    Job,
    Argument,
}

/// With `separate` the command is started once more, and that process runs no jobs. With `child` the handler's
/// only child is its monitor too.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum MonitorProcess {
    Separate,
    Child,
}

impl HandlerConfig {
    /// Whether the command names this Python module. A part of it has several words if it is a script for a shell.
    pub(super) fn runs_module(&self, module: &str) -> bool {
        self.command.iter().flat_map(|part| part.split_whitespace()).any(|word| word == module)
    }

    pub(super) fn runs_celery(&self) -> bool {
        self.runs_module("leasehold.celery")
    }

    /// A Celery handler always has a monitor, as a chord whose task leasehold has ended would otherwise hang.
    pub fn monitor(&self) -> Option<MonitorProcess> {
        self.monitor.or(self.runs_celery().then_some(MonitorProcess::Separate))
    }

    pub fn processes(&self) -> usize {
        self.processes.unwrap_or(1)
    }

    pub fn in_flight(&self) -> usize {
        self.in_flight.unwrap_or(1)
    }

    /// How many calls the handler can have at once, if that is limited.
    pub fn capacity(&self) -> Option<usize> {
        (self.kind == HandlerKind::Process)
            .then(|| self.processes().saturating_mul(self.in_flight()))
    }
}
