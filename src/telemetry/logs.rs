//! Logs on standard error: text for a terminal, and one flat JSON object a line for anything else.

use std::io::{IsTerminal, Write};
use std::sync::OnceLock;
use std::time::SystemTime;

use serde::Serializer;
use serde_json::Value;
use tracing::field::{Field, Visit};
use tracing::level_filters::LevelFilter;
use tracing::span::{Attributes, Id};
use tracing::{Event, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::MakeWriter;
use tracing_subscriber::layer::{Context, SubscriberExt};
use tracing_subscriber::registry::LookupSpan;
use tracing_subscriber::util::SubscriberInitExt;
use tracing_subscriber::{Layer, Registry, fmt, reload};

use super::log_queue::LogQueue;
use crate::config::{LogFormat, LogLevel};

static FILTER: OnceLock<reload::Handle<Targets, Registry>> = OnceLock::new();

fn filter(level: LogLevel) -> Targets {
    // These libraries are silenced. They log each failure that we report ourselves, and at their
    // lower levels the data that they send.
    let silent = [
        "lapin",
        "amq_protocol",
        "amq_protocol_tcp",
        "redis",
        "hyper_util",
        "reqwest",
        "rustls",
        "rustls_platform_verifier",
    ];
    let default = match level {
        LogLevel::Error => LevelFilter::ERROR,
        LogLevel::Warn => LevelFilter::WARN,
        LogLevel::Info => LevelFilter::INFO,
        LogLevel::Debug => LevelFilter::DEBUG,
    };
    Targets::new()
        .with_targets(silent.map(|target| (target, LevelFilter::OFF)))
        .with_default(default)
}

/// Starts logging for a command, which waits until each line is written.
pub(crate) fn start(level: LogLevel, format: LogFormat) {
    start_with(level, format, std::io::stderr);
}

/// Starts logging for the daemon, which never waits for a line to be written. The daemon must call
/// `log_queue::flush` before it exits.
pub(crate) fn start_queued(level: LogLevel, format: LogFormat) {
    let queue = LogQueue::start();
    start_with(level, format, move || queue.clone());
}

/// Installs our subscriber, unless the program has one of its own.
fn start_with<W>(level: LogLevel, format: LogFormat, writer: W)
where
    W: for<'a> MakeWriter<'a> + Send + Sync + 'static,
{
    let on_terminal = std::io::stderr().is_terminal();
    let json = match format {
        LogFormat::Auto => !on_terminal,
        LogFormat::Json => true,
        LogFormat::Text => false,
    };
    let lines = if json {
        JsonLines(writer).boxed()
    } else {
        fmt::layer().with_writer(writer).with_ansi(on_terminal).with_target(false).boxed()
    };
    let (filter, handle) = reload::Layer::new(filter(level));
    if tracing_subscriber::registry().with(filter).with(lines).try_init().is_ok() {
        let _ = FILTER.set(handle);
    }
}

pub(crate) fn set_level(level: LogLevel) {
    if let Some(handle) = FILTER.get() {
        let _ = handle.reload(filter(level));
    }
}

/// A layer that writes each event as one flat JSON object. The stock JSON layer nests a span's
/// fields, and encodes them whether or not anything is logged. That would be wasteful, as every job
/// has a span and most log nothing.
struct JsonLines<W>(W);

/// The fields of a span or a log line. A later value replaces an earlier one of the same name.
#[derive(Default)]
struct LogFields(Vec<(&'static str, Value)>);

impl LogFields {
    fn set(&mut self, name: &'static str, value: impl Into<Value>) {
        self.0.retain(|(other, _)| *other != name);
        self.0.push((name, value.into()));
    }
}

impl Visit for LogFields {
    fn record_debug(&mut self, field: &Field, value: &dyn std::fmt::Debug) {
        self.set(field.name(), format!("{value:?}"));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.set(field.name(), value);
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.set(field.name(), value);
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.set(field.name(), value);
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.set(field.name(), value);
    }
}

impl<S, W> Layer<S> for JsonLines<W>
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    W: for<'a> MakeWriter<'a> + 'static,
{
    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        let mut fields = LogFields::default();
        attributes.record(&mut fields);
        if let Some(span) = context.span(id) {
            span.extensions_mut().insert(fields);
        }
    }

    fn on_event(&self, event: &Event<'_>, context: Context<'_, S>) {
        let mut line = LogFields::default();
        line.set("timestamp", humantime::format_rfc3339_micros(SystemTime::now()).to_string());
        line.set("level", event.metadata().level().as_str());
        for span in context.event_scope(event).into_iter().flat_map(|scope| scope.from_root()) {
            let extensions = span.extensions();
            for (name, value) in extensions.get::<LogFields>().iter().flat_map(|fields| &fields.0) {
                line.set(name, value.clone());
            }
        }
        event.record(&mut line);

        let mut bytes = Vec::new();
        if serde_json::Serializer::new(&mut bytes).collect_map(line.0).is_ok() {
            bytes.push(b'\n');
            let _ = self.0.make_writer().write_all(&bytes);
        }
    }
}
