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

use super::OutcomeLabel;
use crate::job::Message;

#[derive(Default)]
pub(crate) struct Tracer(Option<(SdkTracerProvider, SdkTracer)>);

fn variable(name: &str) -> Option<String> {
    std::env::var(name)
        .ok()
        .map(|value| value.trim().to_lowercase())
        .filter(|value| !value.is_empty())
}

/// The SDK reads the other variables, but not those that switch it on and off.
fn is_asked_for() -> bool {
    let has_endpoint = ["OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"]
        .into_iter()
        .any(|name| variable(name).is_some());
    let chosen = variable("OTEL_TRACES_EXPORTER")
        .map(|names| names.split(',').any(|name| name.trim() == "otlp"));
    variable("OTEL_SDK_DISABLED").as_deref() != Some("true") && chosen.unwrap_or(has_endpoint)
}

impl Tracer {
    pub fn from_environment() -> Self {
        if !is_asked_for() {
            return Self(None);
        }
        let protocol = variable("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL")
            .or_else(|| variable("OTEL_EXPORTER_OTLP_PROTOCOL"));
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
        let is_named = variable("OTEL_SERVICE_NAME").is_some()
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

    /// The span of one delivery, continuing the trace of its last copy or else of its producer.
    pub fn process(&self, queue: &str, message: &Message, tag: u64) -> Span {
        let Some((_, tracer)) = &self.0 else { return Span(None) };
        let traceparent = message
            .own_headers
            .traceparent
            .as_deref()
            .or_else(|| message.text_header("traceparent"));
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
        attributes.extend(
            message
                .properties
                .message_id
                .clone()
                .map(|id| KeyValue::new("messaging.message.id", id)),
        );
        let builder = tracer
            .span_builder(format!("process {queue}"))
            .with_kind(SpanKind::Consumer)
            .with_attributes(attributes);
        Span(Some(
            (tracer.clone(), parent.with_span(builder.start_with_context(tracer, &parent))).into(),
        ))
    }

    /// Sends the spans that are left, waiting no longer than `patience`.
    pub async fn flush(&self, patience: Duration) {
        let Some((provider, _)) = self.0.clone() else { return };
        let _ = tokio::task::spawn_blocking(move || provider.shutdown_with_timeout(patience)).await;
    }
}

/// Ends when it is dropped.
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

    /// Adds a child that has lasted this long, and ends now.
    pub fn record(&self, name: &'static str, duration: Duration) {
        if let Some((tracer, parent)) = self.0.as_deref() {
            let began = SystemTime::now() - duration;
            drop(
                tracer.span_builder(name).with_start_time(began).start_with_context(tracer, parent),
            );
        }
    }

    pub fn set(&self, name: &'static str, value: &str) {
        if let Some(context) = self.context() {
            context.span().set_attribute(KeyValue::new(name, value.to_owned()));
        }
    }

    pub fn finish(self, outcome: OutcomeLabel) {
        self.set("leasehold.outcome", outcome.as_str());
        if let (Some(context), OutcomeLabel::Retried | OutcomeLabel::Dead) =
            (self.context(), outcome)
        {
            self.set("error.type", outcome.as_str());
            context.span().set_status(Status::error(outcome.as_str()));
        }
    }

    pub fn trace_id(&self) -> Option<String> {
        Some(self.context()?.span().span_context().trace_id().to_string())
    }

    pub fn traceparent(&self) -> Option<String> {
        let (context, mut carrier) = (self.context()?, HashMap::new());
        TraceContextPropagator::new().inject_context(context, &mut carrier);
        carrier.remove("traceparent")
    }
}
