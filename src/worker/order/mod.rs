//! The sequencer of ordered queues, which docs/order.md describes.
//!
//! One replica at a time is a queue's *sequencer*, and its time in that role is a *term*. The sequencer
//! alone consumes the producers' queue. It gives each job a *place* in Redis, and holds the job until that
//! place *has its turn*, which is when no earlier place conflicts with it. It then *forwards* the job to
//! the queue that all replicas consume, or gives it to its own dispatcher as a *local delivery*. So
//! replicas only receive jobs that have their turn, and admit, retry and defer them like any other. A job's
//! commit frees its place. Only a local delivery can come ahead of its turn, in a `series`.
//!
//! The sequencer can hold only a window of messages. It sets the long backlog of a key aside in an overflow queue, moves
//! other jobs with a long wait to a *waiting queue*, and jobs behind a *halt*, which is a dead letter that keeps its
//! place, to a *parked queue*. These and the producers' queue are its *sources*. A queue with `debounce` has a sequencer too, which numbers
//! its debounced jobs.
//!
//! - `election`: becoming the sequencer. `context` has what outlasts a term.
//! - `sequencer`: the loop of one term, with its calls to Redis and its publishes.
//! - `held_messages`: deciding where each message goes. `rotation` reaches a job in the middle of a queue,
//!   by moving the jobs before it to the back.
//! - `message_summary`: what the sequencer reads from a message.
//! - `debounced_messages`: numbering debounced jobs.
//! - `windows`: the size of each source's window.
//! - `status`: what the replica's metrics and readiness show.
//! - `cleanup`: returning the jobs of a queue that is no longer ordered.

mod cleanup;
mod context;
mod debounced_messages;
mod election;
mod held_messages;
mod message_summary;
mod rotation;
mod sequencer;
pub(super) mod status;
mod windows;

pub(super) use cleanup::OrderCleanup;
pub(super) use election::keep_sequencing;
