//! How the tenants of a queue with `fair_by` share a replica's slots.
//!
//! Each tenant is *charged* for the handler time of its jobs, and the next slot goes to the tenant that has been charged
//! least. A job is charged an estimate as its slot is reserved, so that one tenant does not get all the slots that are
//! free at once. The charge then follows the job's real time. A tenant is known only while the replica holds a job of it.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};
use std::ops::{Index, IndexMut};
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;
use slab::Slab;

use super::interface::Age;

pub(super) type TenantId = usize;

pub(super) struct Tenant {
    pub name: Arc<str>,
    /// How many of the tenant's jobs the replica holds.
    jobs: usize,
    /// The handler time that the tenant has been charged. Only the differences between tenants mean anything.
    pub charged: Duration,
    /// The mean duration of the tenant's recent runs.
    pub run_time: Option<Duration>,
    /// How many of the tenant's jobs have been charged for a run that has not ended.
    pub unfinished: u32,
}

impl Tenant {
    /// What to charge for the tenant's next job. Until one of its runs has ended, its jobs may take any time, so each is
    /// charged more than the last. It could otherwise take every slot before that shows.
    pub fn estimate(&self, usual_run_time: Duration) -> Duration {
        self.run_time.unwrap_or(usual_run_time.saturating_mul(self.unfinished + 1))
    }
}

/// The tenants of one queue.
#[derive(Default)]
pub(super) struct Tenants {
    tenants: Slab<Tenant>,
    by_name: HashMap<Arc<str>, TenantId>,
    /// What the tenant that was last given a slot had been charged. No tenant falls far behind this, so none can save up
    /// a share while it has no job that could run.
    pub level: Duration,
}

impl Tenants {
    /// Adds a job to its tenant. A new tenant begins half a run above the level. So it goes before the tenants that have
    /// just had a slot, and an endless stream of new tenants still raises the level until those have their turn.
    pub fn join(&mut self, name: &Arc<str>, usual_run_time: Duration) -> TenantId {
        let id = *self.by_name.entry(name.clone()).or_insert_with(|| {
            let charged = self.level + usual_run_time / 2;
            self.tenants.insert(Tenant {
                name: name.clone(),
                jobs: 0,
                charged,
                run_time: None,
                unfinished: 0,
            })
        });
        self.tenants[id].jobs += 1;
        id
    }

    pub fn leave(&mut self, id: TenantId) {
        self.tenants[id].jobs -= 1;
        if self.tenants[id].jobs == 0 {
            self.by_name.remove(&self.tenants.remove(id).name);
        }
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.tenants.is_empty()
    }
}

impl Index<TenantId> for Tenants {
    type Output = Tenant;

    fn index(&self, id: TenantId) -> &Tenant {
        &self.tenants[id]
    }
}

impl IndexMut<TenantId> for Tenants {
    fn index_mut(&mut self, id: TenantId) -> &mut Tenant {
        &mut self.tenants[id]
    }
}

/// Orders the jobs of one queue by their claim to the next slot, the strongest first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Precedence {
    priority: Reverse<u8>,
    /// What the job's tenant has been charged, which is zero if the queue has no `fair_by`.
    charged: Duration,
}

/// The eligible jobs of one tenant and one type.
struct TenantJobs {
    charged: Duration,
    jobs: BTreeSet<Age>,
}

impl TenantJobs {
    fn first(&self) -> Option<(Precedence, Age)> {
        let age = *self.jobs.first()?;
        Some((Precedence { priority: age.priority, charged: self.charged }, age))
    }
}

/// The jobs of one type that wait only for a slot.
#[derive(Default)]
pub(super) struct EligibleJobs {
    all: BTreeSet<Age>,
    by_tenant: FxHashMap<TenantId, TenantJobs>,
    /// The first job of each tenant.
    firsts: BTreeSet<(Precedence, Age)>,
}

impl EligibleJobs {
    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub fn oldest(&self) -> Option<Age> {
        self.all.first().copied()
    }

    /// The job that is to get the type's next slot.
    pub fn next(&self) -> Option<(Precedence, Age)> {
        self.firsts.first().copied().or_else(|| {
            let age = self.oldest()?;
            Some((Precedence { priority: age.priority, charged: Duration::ZERO }, age))
        })
    }

    /// `tenant` has the job's tenant and what that has been charged, if the queue has `fair_by`.
    pub fn insert(&mut self, age: Age, tenant: Option<(TenantId, Duration)>) {
        self.all.insert(age);
        if let Some((tenant, charged)) = tenant {
            self.by_tenant.entry(tenant).or_insert(TenantJobs { charged, jobs: BTreeSet::new() });
            self.change(tenant, |own| own.jobs.insert(age));
        }
    }

    pub fn remove(&mut self, age: Age, tenant: Option<TenantId>) {
        self.all.remove(&age);
        if let Some(tenant) = tenant {
            self.change(tenant, |own| own.jobs.remove(&age));
        }
    }

    pub fn set_charged(&mut self, tenant: TenantId, charged: Duration) {
        self.change(tenant, |own| own.charged = charged);
    }

    fn change<T>(&mut self, tenant: TenantId, change: impl FnOnce(&mut TenantJobs) -> T) {
        let Some(own) = self.by_tenant.get_mut(&tenant) else { return };
        let before = own.first();
        change(own);
        let after = own.first();
        if before != after {
            before.inspect(|first| _ = self.firsts.remove(first));
            self.firsts.extend(after);
        }
        if after.is_none() {
            self.by_tenant.remove(&tenant);
        }
    }
}
