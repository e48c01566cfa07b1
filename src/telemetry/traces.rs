//! OpenTelemetry traces over OTLP. Unless the `OTEL_*` variables ask for them, spans are empty and free.

use std::collections::HashMap;
use std::time::{Duration, SystemTime};

use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{SpanKind, Status, TraceContextExt, Tracer as _, TracerProvider};
use opentelemetry::{Context, KeyValue};
use opentelemetry_otlp::SpanExporter;
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::resource::{EnvResourceDetector, ResourceDetector};
use opentelemetry_sdk::trace::{SdkTracer, SdkTracerProvider};
use tracing::warn;

use super::metrics::OutcomeLabel;
use crate::job::Message;

/// Starts the spans of deliveries. It holds `None` if traces are off.
#[derive(Default)]
pub(crate) struct Tracer(Option<(SdkTracerProvider, SdkTracer)>);

/// Returns an environment variable in lower case, unless it is unset or blank.
fn env_var(name: &str) -> Option<String> {
    let value = std::env::var(name).ok()?.trim().to_lowercase();
    (!value.is_empty()).then_some(value)
}

/// Whether the environment asks for traces. The SDK reads the other `OTEL_*` variables, but not
/// those that switch it on and off.
fn is_enabled() -> bool {
    let has_endpoint = ["OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"]
        .into_iter()
        .any(|name| env_var(name).is_some());
    let chosen = env_var("OTEL_TRACES_EXPORTER")
        .map(|names| names.split(',').any(|name| name.trim() == "otlp"));
    env_var("OTEL_SDK_DISABLED").as_deref() != Some("true") && chosen.unwrap_or(has_endpoint)
}

impl Tracer {
    pub fn from_environment() -> Self {
        if !is_enabled() {
            return Self(None);
        }
        let protocol = env_var("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL")
            .or_else(|| env_var("OTEL_EXPORTER_OTLP_PROTOCOL"));
        if let Some(protocol) = protocol.filter(|protocol| protocol != "http/protobuf") {
            warn!(
                "traces are off: the OTLP protocol {protocol} is not supported; use http/protobuf, usually on port 4318"
            );
            return Self(None);
        }
        let Ok(exporter) = SpanExporter::builder().with_http().build() else {
            // The error may quote a header or a URL with a secret.
            warn!(
                "traces are off: an OTEL_EXPORTER_OTLP_* variable is invalid, or asks for compression"
            );
            return Self(None);
        };
        let is_named = env_var("OTEL_SERVICE_NAME").is_some()
            || EnvResourceDetector::new().detect().get(&"service.name".into()).is_some();
        let resource = Resource::builder()
            .with_attributes((!is_named).then(|| KeyValue::new("service.name", "leasehold")));
        let provider = SdkTracerProvider::builder()
            .with_batch_exporter(exporter)
            .with_resource(resource.build())
            .build();
        let tracer = provider.tracer("leasehold");
        Self(Some((provider, tracer)))
    }

    /// Starts the span of one delivery. For a copy, its parent is the span of the delivery that
    /// published the copy, if that was traced. Otherwise it continues the producer's trace.
    pub fn delivery_span(&self, queue: &str, message: &Message, tag: u64) -> Span {
        let Some((_, tracer)) = &self.0 else { return Span(None) };
        let of_last_copy = message.own_headers.traceparent.as_deref();
        let traceparent = of_last_copy.or_else(|| message.text_header("traceparent"));
        let carried =
            [("traceparent", traceparent), ("tracestate", message.text_header("tracestate"))];
        let carrier: HashMap<String, String> = carried
            .into_iter()
            .filter_map(|(name, value)| Some((name.into(), value?.into())))
            .collect();
        let parent = TraceContextPropagator::new().extract(&carrier);

        let mut attributes = vec![
            KeyValue::new("messaging.system", "rabbitmq"),
            KeyValue::new("messaging.operation.type", "process"),
            KeyValue::new("messaging.operation.name", "process"),
            KeyValue::new("messaging.destination.name", queue.to_owned()),
            KeyValue::new(
                "messaging.rabbitmq.destination.routing_key",
                message.routing_key.clone(),
            ),
            KeyValue::new("messaging.rabbitmq.message.delivery_tag", tag.cast_signed()),
            KeyValue::new("leasehold.attempt", i64::from(message.own_headers.attempts) + 1),
        ];
        if let Some(id) = &message.properties.message_id {
            attributes.push(KeyValue::new("messaging.message.id", id.clone()));
        }
        let builder = tracer
            .span_builder(format!("process {queue}"))
            .with_kind(SpanKind::Consumer)
            .with_attributes(attributes);
        let context = parent.with_span(builder.start_with_context(tracer, &parent));
        Span(Some(Box::new((tracer.clone(), context))))
    }

    /// Sends the spans that are left, waiting no longer than `timeout`.
    pub async fn flush(&self, timeout: Duration) {
        let Some((provider, _)) = self.0.clone() else { return };
        let _ = tokio::task::spawn_blocking(move || provider.shutdown_with_timeout(timeout)).await;
    }
}

/// A span of a trace, which ends when it is dropped. It holds `None` if traces are off.
pub(crate) struct Span(Option<Box<(SdkTracer, Context)>>);

impl Span {
    fn context(&self) -> Option<&Context> {
        self.0.as_deref().map(|(_, context)| context)
    }

    pub fn child(&self, name: &'static str) -> Self {
        Self(self.0.as_deref().map(|(tracer, parent)| {
            (tracer.clone(), parent.with_span(tracer.start_with_context(name, parent))).into()
        }))
    }

    /// Adds a child span that has lasted for `duration` and ends now.
    pub fn record_child(&self, name: &'static str, duration: Duration) {
        if let Some((tracer, parent)) = self.0.as_deref() {
            let began = SystemTime::now() - duration;
            let builder = tracer.span_builder(name).with_start_time(began);
            drop(builder.start_with_context(tracer, parent));
        }
    }

    pub fn set_attribute(&self, name: &'static str, value: &str) {
        if let Some(context) = self.context() {
            context.span().set_attribute(KeyValue::new(name, value.to_owned()));
        }
    }

    pub fn finish(self, outcome: OutcomeLabel) {
        self.set_attribute("leasehold.outcome", outcome.as_str());
        if let Some(context) = self.context()
            && matches!(outcome, OutcomeLabel::Retried | OutcomeLabel::Dead)
        {
            self.set_attribute("error.type", outcome.as_str());
            context.span().set_status(Status::error(outcome.as_str()));
        }
    }

    pub fn trace_id(&self) -> Option<String> {
        Some(self.context()?.span().span_context().trace_id().to_string())
    }

    pub fn traceparent(&self) -> Option<String> {
        let context = self.context()?;
        let mut carrier = HashMap::new();
        TraceContextPropagator::new().inject_context(context, &mut carrier);
        carrier.remove("traceparent")
    }
}
