//! Lists the fleet's replicas for the operator: the reports of the live ones, and the ones that are lost.

use std::time::Duration;

use serde::Serialize;

use super::heartbeat::LOST_FOR;
use super::report::Report;
use crate::store::error::StoreError;
use crate::store::handle::Store;
use crate::store::script::reply::milliseconds;

/// A replica reports twice a second, so after this long a silence it is listed as lost.
const LOST_AFTER: Duration = Duration::from_secs(3);

/// A replica that has stopped reporting, and has not signed off.
#[derive(Serialize)]
pub(crate) struct LostReplica {
    pub id: String,
    pub name: String,
    pub silent_ms: u64,
}

impl Store {
    pub async fn lost_replicas(&self) -> Result<Vec<LostReplica>, StoreError> {
        let (now, heard) = (self.now_ms().await?, self.key("heard"));
        let [from, to] = [LOST_FOR, LOST_AFTER].map(|span| now - milliseconds(span));
        let silent: Vec<(String, f64)> =
            self.query_one(redis::pipe().zrangebyscore_withscores(heard, from, to)).await?;
        let lost = |(member, heard): &(String, f64)| {
            // A member is the replica's session id, a space and its name.
            let (id, name) = member.split_once(' ').unwrap_or((member, ""));
            LostReplica { id: id.to_owned(), name: name.to_owned(), silent_ms: now - *heard as u64 }
        };
        Ok(silent.iter().map(lost).collect())
    }

    /// The latest report of each live replica, in the order of their hosts.
    pub async fn reports(&self) -> Result<Vec<Report>, StoreError> {
        let sessions = self.members("replicas").await?;
        if sessions.is_empty() {
            return Ok(Vec::new());
        }
        let keys: Vec<_> = sessions.iter().map(|session| self.report_key(session)).collect();
        let texts: Vec<Option<Vec<u8>>> =
            self.query_one(redis::pipe().cmd("MGET").arg(keys)).await?;
        let reports = texts.iter().flatten().map(|text| serde_json::from_slice(text));
        let mut reports: Vec<Report> = reports
            .collect::<Result<_, _>>()
            .map_err(|error| StoreError::Malformed(format!("a replica's report: {error}")))?;
        reports.sort_unstable_by(|a, b| (&a.host, a.pid).cmp(&(&b.host, b.pid)));
        Ok(reports)
    }
}
