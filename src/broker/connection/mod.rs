//! Connections to RabbitMQ.
//!
//! - `connect`: opening a connection, with TLS and failover between nodes.
//! - `frame_filter`: a filter on the socket, for messages that `lapin` cannot parse.

pub(super) mod connect;
mod frame_filter;
