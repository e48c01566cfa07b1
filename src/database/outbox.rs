//! [`Outbox`], which reads and deletes the messages that applications have left in a database. relay.sql has the rules.

use std::time::{Duration, SystemTime};

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio_postgres::Row;
use tokio_postgres::types::Type;

use super::error::DatabaseError;
use super::pool::ConnectionPool;
use crate::job::{Destination, Lineage, OutboxMessage};

/// A call returns no more rows once it has this many, or this many bytes of their bodies.
const MAX_ROWS: i32 = 4000;
const MAX_BYTES: i32 = 4 << 20;
/// No more of one destination's rows than this are counted, so that a large backlog does not make counting slow.
pub(crate) const MAX_COUNTED: u64 = 100_000;
/// A message whose wait has a known cause is reported after this long.
const USUAL_WAIT_MS: u64 = 1000;
/// Any other message is reported after this long.
const LONG_WAIT_MS: u64 = 30_000;

pub(crate) struct Outbox<'a>(pub(super) &'a ConnectionPool);

/// Says which rows a replica can send. Both lists have destinations as the outbox's column has them.
pub(crate) struct OutboxFilter {
    /// The jobs that the replica knows. It can send to any queue and any exchange.
    pub jobs: Vec<String>,
    /// The destinations that must wait.
    pub skipped: Vec<String>,
}

#[derive(Clone)]
pub(crate) struct RelayIdentity {
    /// A text that no other relay has.
    pub name: String,
    /// A digest of the jobs that the relay knows.
    pub known_jobs: String,
}

/// One turn of a replica at sending from an outbox.
pub(crate) struct Round<'a> {
    /// A text that no other round has.
    pub name: String,
    pub relay: &'a RelayIdentity,
    /// How long other replicas wait for the round, unless it is renewed.
    pub lease: Duration,
}

pub(crate) struct OutboxRow {
    /// The destination as it is written. With `number`, it identifies the row.
    pub destination: String,
    pub number: i64,
    pub lineage: Lineage,
    pub created_at: SystemTime,
    /// Whether the broker may have taken the message in an earlier round.
    pub may_have_been_sent: bool,
    /// Why an earlier round has not sent the message.
    pub error: Option<String>,
    /// The schema's functions write only rows that can be read, but an operator may edit one.
    pub message: Result<OutboxMessage, String>,
}

/// What a round has found out about a row that stays in the outbox.
#[derive(Serialize)]
pub(crate) struct RowFailure<'a> {
    pub destination: &'a str,
    pub number: i64,
    pub error: &'a str,
    pub may_have_been_sent: bool,
    /// If the fault is the row's own, no round takes the row for this many milliseconds.
    pub retry_ms: Option<u64>,
}

/// What waits in an outbox for one destination.
#[derive(Serialize)]
pub(crate) struct DestinationStatus {
    #[serde(flatten)]
    pub destination: Destination,
    /// The number of messages, up to `MAX_COUNTED`.
    pub messages: u64,
    pub oldest_ms: u64,
    /// Why the first message has not been sent, if a replica has tried.
    pub error: Option<String>,
}

impl DestinationStatus {
    /// Says why the messages wait, if they have waited for longer than they should. `is_known` is asked about a job.
    pub fn trouble(&self, is_known: impl Fn(&str) -> bool) -> Option<String> {
        match &self.destination {
            // Another fleet that uses the same database may be about to send them.
            _ if self.oldest_ms < USUAL_WAIT_MS => None,
            Destination::Job(name) if !is_known(name) => {
                Some("no replica knows that job".to_owned())
            }
            _ if self.error.is_some() => self.error.clone(),
            _ => (self.oldest_ms >= LONG_WAIT_MS)
                .then(|| format!("the oldest has waited for {}s", self.oldest_ms / 1000)),
        }
    }
}

impl OutboxRow {
    fn read(row: &Row) -> Result<Self, DatabaseError> {
        Ok(Self {
            destination: row.try_get("destination")?,
            number: row.try_get("number")?,
            lineage: Lineage::of_outbox_row(row.try_get("lineage")?),
            created_at: row.try_get("created_at")?,
            may_have_been_sent: row.try_get("may_have_been_sent")?,
            error: row.try_get("error")?,
            message: read_message(row).map_err(|cause| format!("the row cannot be read: {cause}")),
        })
    }
}

fn read_message(row: &Row) -> Result<OutboxMessage, Box<dyn std::error::Error>> {
    fn parse<T: DeserializeOwned>(json: Option<&str>) -> serde_json::Result<Option<T>> {
        json.map(serde_json::from_str).transpose()
    }
    let destination = Destination::parse(row.try_get("destination")?);
    let destination = destination.ok_or("its destination is not a job, a queue or an exchange")?;
    let body: Vec<u8> = row.try_get("body")?;
    if let Destination::Job(_) = destination {
        str::from_utf8(&body)?;
    }
    let delay_ms: Option<i64> = row.try_get("delay_ms")?;
    Ok(OutboxMessage {
        destination,
        id: row.try_get("id")?,
        body,
        headers: parse(row.try_get("headers")?)?,
        delay: Duration::from_millis(delay_ms.unwrap_or_default().try_into().unwrap_or_default()),
        is_mandatory: row.try_get("is_mandatory")?,
        routing_key: row.try_get::<_, Option<_>>("routing_key")?.unwrap_or_default(),
        properties: parse(row.try_get("properties")?)?,
    })
}

fn millis(time: Duration) -> i32 {
    time.as_millis().try_into().unwrap_or(i32::MAX)
}

impl Outbox<'_> {
    /// Returns whether any row passes the filter, and the relay that has sent last.
    pub async fn poll(
        &self,
        filter: &OutboxFilter,
    ) -> Result<(bool, Option<RelayIdentity>), DatabaseError> {
        let parameters =
            [(&filter.jobs as _, Type::TEXT_ARRAY), (&filter.skipped as _, Type::TEXT_ARRAY)];
        let row =
            self.0.query_row("SELECT * FROM leasehold.poll_outbox($1, $2)", &parameters).await?;
        let last = Option::zip(row.try_get("last_relay")?, row.try_get("its_known_jobs")?);
        let last = last.map(|(name, known_jobs)| RelayIdentity { name, known_jobs });
        Ok((row.try_get("has_rows")?, last))
    }

    /// Returns the first rows that pass the filter. With none the round has not begun, as when another is under way.
    pub async fn begin_round(
        &self,
        round: &Round<'_>,
        filter: &OutboxFilter,
    ) -> Result<Vec<OutboxRow>, DatabaseError> {
        let statement = "SELECT * FROM leasehold.begin_round($1, $2, $3, $4, $5, $6, $7, $8)";
        let parameters = [
            (&round.name as _, Type::TEXT),
            (&round.relay.name as _, Type::TEXT),
            (&round.relay.known_jobs as _, Type::TEXT),
            (&millis(round.lease) as _, Type::INT4),
            (&filter.jobs as _, Type::TEXT_ARRAY),
            (&filter.skipped as _, Type::TEXT_ARRAY),
            (&MAX_ROWS as _, Type::INT4),
            (&MAX_BYTES as _, Type::INT4),
        ];
        self.0.query(statement, &parameters).await?.iter().map(OutboxRow::read).collect()
    }

    pub async fn renew_round(&self, round: &Round<'_>) -> Result<(), DatabaseError> {
        let parameters = [(&round.name as _, Type::TEXT), (&millis(round.lease) as _, Type::INT4)];
        self.0.query("SELECT leasehold.renew_round($1, $2)", &parameters).await.map(drop)
    }

    /// Deletes the rows that are `sent`, and ends the round. Returns true if no other round can have had its rows since
    /// it began.
    pub async fn end_round(
        &self,
        round: &Round<'_>,
        sent: &[&OutboxRow],
        failures: &[RowFailure<'_>],
    ) -> Result<bool, DatabaseError> {
        let (destinations, numbers): (Vec<&str>, Vec<i64>) =
            sent.iter().map(|row| (row.destination.as_str(), row.number)).unzip();
        let failures = serde_json::to_string(failures).unwrap_or_default();
        let parameters = [
            (&round.name as _, Type::TEXT),
            (&destinations as _, Type::TEXT_ARRAY),
            (&numbers as _, Type::INT8_ARRAY),
            (&failures as _, Type::TEXT),
        ];
        self.0.query_value("SELECT leasehold.end_round($1, $2, $3, $4::json)", &parameters).await
    }

    /// Says what waits for each destination that has rows.
    pub async fn status(&self) -> Result<Vec<DestinationStatus>, DatabaseError> {
        let parameters = [(&MAX_COUNTED.cast_signed() as _, Type::INT8)];
        let rows = self.0.query("SELECT * FROM leasehold.outbox_status($1)", &parameters).await?;
        let read = |row: &Row| {
            let count = |name| row.try_get::<_, i64>(name).map(|it| it.max(0).cast_unsigned());
            let written: &str = row.try_get("destination")?;
            let unreadable = || Destination::Exchange(written.to_owned());
            Ok(DestinationStatus {
                destination: Destination::parse(written).unwrap_or_else(unreadable),
                messages: count("messages")?,
                oldest_ms: count("oldest_ms")?,
                error: row.try_get("error")?,
            })
        };
        rows.iter().map(read).collect()
    }

    /// Returns the first of a destination's rows whose numbers are above `after`.
    pub async fn read(
        &self,
        destination: &Destination,
        after: i64,
    ) -> Result<Vec<OutboxRow>, DatabaseError> {
        let parameters = [
            (&destination.to_string() as _, Type::TEXT),
            (&after as _, Type::INT8),
            (&MAX_ROWS as _, Type::INT4),
            (&MAX_BYTES as _, Type::INT4),
        ];
        let statement = "SELECT * FROM leasehold.read_outbox($1, $2, $3, $4)";
        self.0.query(statement, &parameters).await?.iter().map(OutboxRow::read).collect()
    }
}
