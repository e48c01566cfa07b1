//! The one task that has every job of the replica in hand. It tells admission what happens, and
//! carries out what that decides. It never waits for anything but its next event.
//!
//! A job's path reads through its files in order: `deliveries`, `locks` and `runs`, and `main_loop`
//! calls them. `batches` is `runs` for several jobs in one call.

mod activity;
mod batches;
mod confirmations;
mod deliveries;
mod locks;
mod main_loop;
mod outage;
mod runs;
mod state;

pub(super) use state::Dispatcher;
