//! The part of a job's path that is in the user's database. A `run` is wrapped in a claim; the
//! `verdict` on that claim outranks whatever the handler says; and the `ending` of the delivery
//! waits until the database agrees with it.

mod ending;
mod run;
mod verdict;

pub(super) use ending::{confirm, end_unless_done};
pub(crate) use run::claim_for;
pub(super) use run::under_claim;
pub(super) use verdict::{Verdict, conclude};
pub(crate) use verdict::{outputs_of, uncommitted_error};
