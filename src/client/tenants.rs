//! Adding up what the replicas report of a queue's tenants.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::Serialize;

use crate::store::Report;

const MAX_TENANTS_LISTED: usize = 10;

#[derive(Debug, PartialEq, Serialize)]
pub(crate) struct TenantStatus {
    /// The name is empty for the messages that have no tenant.
    pub tenant: String,
    pub running: u64,
    /// How many of the tenant's jobs wait in replicas or are set aside. Those that no replica has read are not known.
    pub waiting: u64,
}

pub(super) fn busiest_tenants(queue: &str, replicas: &[Report]) -> Vec<TenantStatus> {
    let mut sums = BTreeMap::<&str, (u64, u64, u64)>::new();
    let reports = replicas.iter().flat_map(|replica| &replica.tenants);
    for report in reports.filter(|report| report.queue == queue) {
        let (running, held, set_aside) = sums.entry(&report.tenant).or_default();
        *running = running.saturating_add(report.running);
        *held = held.saturating_add(report.held);
        // All replicas count the same overflow queues.
        *set_aside = report.set_aside.max(*set_aside);
    }
    let describe = |(tenant, (running, held, set_aside)): (&str, (u64, u64, u64))| TenantStatus {
        tenant: tenant.to_owned(),
        running,
        waiting: held.saturating_add(set_aside),
    };
    let mut tenants: Vec<_> = sums.into_iter().map(describe).collect();
    tenants.sort_by_key(|tenant| Reverse((tenant.waiting, tenant.running)));
    tenants.truncate(MAX_TENANTS_LISTED);
    tenants
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::TenantReport;

    #[test]
    fn held_jobs_add_up_and_those_that_are_set_aside_count_once() {
        let report = |queue: &str, tenant: &str, held, set_aside| TenantReport {
            queue: queue.to_owned(),
            tenant: tenant.to_owned(),
            running: 1,
            held,
            set_aside,
        };
        let replicas = [
            vec![report("q", "a", 5, 0), report("q", "b", 2, 100), report("other", "c", 999, 0)],
            vec![report("q", "b", 3, 90)],
        ];
        let tenants =
            busiest_tenants("q", &replicas.map(|tenants| Report { tenants, ..Report::default() }));

        let rows: Vec<_> = tenants.iter().map(|it| (&*it.tenant, it.running, it.waiting)).collect();
        assert_eq!(rows, [("b", 2, 105), ("a", 1, 5)]);
    }
}
