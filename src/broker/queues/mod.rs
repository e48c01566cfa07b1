//! The queues that hold jobs, and how they are declared.
//!
//! - `work_queue`: one queue of jobs, with its dead letters and its delay queues.
//! - `delays`: the delay queues, and the route of a message through them.
//! - `overflow`: the queues in which backlogs are set aside.
//! - `declaration`: finding out how an existing queue was declared.
//! - `topology`: single requests that declare, look up, bind and delete.

pub(super) mod declaration;
pub(super) mod delays;
pub(super) mod overflow;
pub(super) mod topology;
pub(super) mod work_queue;
