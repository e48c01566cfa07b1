//! Charging a job's tenant for its handler time, as the job goes through its stages. `tenants` says why.

use std::time::Duration;

use super::interface::JobId;
use super::state::{Admission, Stage};
use super::tenants::TenantId;
use super::tuning::GUESSED_RUN_TIME;

impl Admission {
    /// Makes a job one of its tenant's, if its queue has `fair_by`.
    pub(super) fn join_tenant(&mut self, id: JobId) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        let run_time = self.slots.types()[job.needs.job_type].run_time.unwrap_or(GUESSED_RUN_TIME);
        let tenants = &mut self.queues[job.source.queue].tenants;
        job.tenant = job.needs.tenant.as_ref().map(|name| tenants.join(name, run_time));
    }

    pub(super) fn leave_tenant(&mut self, id: JobId) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        if let Some(tenant) = job.tenant.take() {
            self.queues[job.source.queue].tenants.leave(tenant);
        }
    }

    /// Notes that a job has been chosen for the next slot, which brings its tenant and the queue's level together.
    pub(super) fn note_chosen(&mut self, id: JobId) {
        let job = &self.jobs[&id];
        let (Some(tenant), queue) = (job.tenant, job.source.queue) else { return };
        let tenants = &mut self.queues[queue].tenants;
        tenants.level = tenants.level.max(tenants[tenant].charged);
        let level = tenants.level;
        self.set_charged(queue, tenant, level);
    }

    /// Brings a job's charge up to date with its stage, after it has spent `time` in the stage `old`.
    pub(super) fn charge_for_stage(&mut self, id: JobId, old: Stage, time: Duration) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        let Some(tenant) = job.tenant else { return };
        let own = &mut self.queues[job.source.queue].tenants[tenant];
        match job.stage {
            Stage::Asking | Stage::InRedis(_) | Stage::Granted | Stage::Running => {
                if job.charge.is_zero() {
                    let of_type = self.slots.types()[job.needs.job_type].run_time;
                    let estimate = own.estimate(of_type.unwrap_or(GUESSED_RUN_TIME));
                    self.set_charge(id, estimate.max(Duration::from_nanos(1)));
                }
            }
            _ if old == Stage::Running => {
                own.run_time = Some(own.run_time.map_or(time, |mean| (mean * 3 + time) / 4));
                // The time of a run that has ended stays with the tenant, whatever becomes of the job.
                let (queue, charged) = (job.source.queue, own.charged + time);
                self.set_charged(queue, tenant, charged);
                self.set_charge(id, Duration::ZERO);
            }
            _ => self.set_charge(id, Duration::ZERO),
        }
    }

    /// Charges the runs that have outlasted their estimates. A tenant with long jobs could otherwise take every slot
    /// before the first of them ends.
    pub(super) fn charge_long_runs(&mut self) {
        let running =
            self.jobs.values().filter(|job| job.tenant.is_some() && job.stage == Stage::Running);
        let times = running.map(|job| (job.age.job, job.charge.max(self.now - job.stage_since)));
        for (id, time) in times.collect::<Vec<_>>() {
            self.set_charge(id, time);
        }
    }

    /// Replaces what a job's tenant has been charged for the job's current run.
    fn set_charge(&mut self, id: JobId, charge: Duration) {
        let Some(job) = self.jobs.get_mut(&id).filter(|job| job.charge != charge) else { return };
        let (Some(tenant), queue) = (job.tenant, job.source.queue) else { return };
        let earlier = std::mem::replace(&mut job.charge, charge);
        let own = &mut self.queues[queue].tenants[tenant];
        own.unfinished =
            own.unfinished + u32::from(earlier.is_zero()) - u32::from(charge.is_zero());
        let charged = own.charged + charge;
        self.set_charged(queue, tenant, charged.saturating_sub(earlier));
    }

    fn set_charged(&mut self, queue: usize, tenant: TenantId, charged: Duration) {
        if std::mem::replace(&mut self.queues[queue].tenants[tenant].charged, charged) != charged {
            self.slots.set_charged(queue, tenant, charged);
        }
    }
}
