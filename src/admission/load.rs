//! What admission can tell of a queue's load: how many slots its jobs could use, and which tenants wait.
//!
//! The jobs that a replica holds from a source stand for those that the broker still has in it.

use std::cmp::Reverse;
use std::collections::HashMap;

use rustc_hash::FxHashMap;

use super::interface::{Source, TenantLoad, UsableSlots};
use super::state::{Admission, Stage, TrackedJob};

/// The broker's jobs count as able to run if at most one in so many of the held ones waits for a key or has a limit.
const RARELY: usize = 10;

/// The waiting jobs that a replica holds from one source.
#[derive(Default)]
struct Sample {
    jobs: usize,
    /// How many of the jobs wait only for a slot and have no limit.
    unhindered: usize,
    /// How many slots those would take.
    slots: f64,
}

impl Sample {
    /// How many slots each further job of the source is likely to be able to use.
    fn slots_for_each_job(&self) -> f64 {
        match self.jobs {
            0 => 1.0,
            jobs if (jobs - self.unhindered) * RARELY <= jobs => self.slots / jobs as f64,
            _ => 0.0,
        }
    }
}

/// The part of a slot that a job takes, which is less than one in a batch.
fn slots_of(job: &TrackedJob) -> f64 {
    1.0 / job.needs.max_batch_size.max(1) as f64
}

impl Admission {
    fn jobs_of(&self, queue: usize) -> impl Iterator<Item = &TrackedJob> {
        self.jobs.values().filter(move |job| job.source.queue == queue)
    }

    fn ready_in(&self, source: Source) -> u32 {
        let state = &self.queues[source.queue];
        source.overflow.map_or(state.ready, |number| state.overflow[number].ready.unwrap_or(0))
    }

    pub fn usable_slots(&self, queue: usize) -> UsableSlots {
        let mut samples = FxHashMap::<_, Sample>::default();
        // This has the slots that the jobs of each limit could use, and the most that the limit allows.
        let mut limits = FxHashMap::<_, (f64, f64)>::default();
        let mut held = 0.0;
        for job in self.jobs_of(queue) {
            let can_start = !self.slots.types()[job.needs.job_type].is_down;
            let slots = match job.stage {
                Stage::Running => 1.0,
                Stage::Asking | Stage::Granted | Stage::Eligible if can_start => slots_of(job),
                _ => 0.0,
            };
            match job.entries.last().zip(job.needs.limit_running) {
                Some((entry, most)) => {
                    limits.entry(entry.line).or_insert((0.0, most.into())).0 += slots
                }
                None => held += slots,
            }
            if job.stage.is_waiting()
                && !matches!(job.stage, Stage::BehindBacklog(_) | Stage::Following)
            {
                let sample = samples.entry(job.source.overflow).or_default();
                sample.jobs += 1;
                if slots > 0.0 && !job.needs.has_limit {
                    (sample.unhindered, sample.slots) =
                        (sample.unhindered + 1, sample.slots + slots);
                }
            }
        }
        held += limits.values().map(|(slots, most)| slots.min(*most)).sum::<f64>();

        // The jobs behind a backlog are like the jobs in its overflow queue.
        let state = &self.queues[queue];
        for (number, source) in state.overflow_sources.iter().enumerate() {
            let each = samples.get(&Some(number)).map_or(0.0, Sample::slots_for_each_job);
            let (count, sample) = (source.behind.len(), samples.entry(None).or_default());
            sample.jobs += count;
            sample.unhindered += if each > 0.0 { count } else { 0 };
            sample.slots += each * count as f64;
            held += each * count as f64;
        }
        let ready = state.sources(queue).filter(|_| state.window.is_open()).map(|source| {
            let each = samples.get(&source.overflow).map_or(1.0, Sample::slots_for_each_job);
            each * f64::from(self.ready_in(source))
        });
        UsableSlots { held: held.ceil() as u64, ready: ready.sum::<f64>().ceil() as u64 }
    }

    /// The tenants of a queue that have the most jobs waiting, up to `limit` of them.
    pub fn busiest_tenants(&self, queue: usize, limit: usize) -> Vec<TenantLoad> {
        let mut tenants = HashMap::<_, TenantLoad>::new();
        for job in self.jobs_of(queue).filter(|job| job.tenant.is_some()) {
            let Some(tenant) = &job.needs.tenant else { continue };
            let new = || TenantLoad { tenant: tenant.clone(), ..TenantLoad::default() };
            let load = tenants.entry(tenant).or_insert_with(new);
            load.running += u64::from(matches!(job.stage, Stage::Running | Stage::Batched));
            load.held += u64::from(job.stage.is_waiting());
        }
        let state = &self.queues[queue];
        let mut set_aside = FxHashMap::<_, HashMap<_, u64>>::default();
        for job in self.jobs_of(queue).filter(|job| job.tenant.is_some()) {
            if let Some((number, tenant)) = job.source.overflow.zip(job.needs.tenant.as_ref()) {
                *set_aside.entry(number).or_default().entry(tenant).or_default() += 1;
            }
        }
        for (number, jobs_by_tenant) in set_aside {
            let ready = u64::from(state.overflow[number].ready.unwrap_or(0));
            let all: u64 = jobs_by_tenant.values().sum();
            for (tenant, jobs) in jobs_by_tenant {
                tenants.entry(tenant).and_modify(|load| load.set_aside += ready * jobs / all);
            }
        }
        let mut tenants: Vec<_> = tenants.into_values().collect();
        tenants.sort_unstable_by_key(|load| Reverse((load.held + load.set_aside, load.running)));
        tenants.truncate(limit);
        tenants
    }
}
