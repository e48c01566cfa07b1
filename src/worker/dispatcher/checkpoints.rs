//! Passing the checkpoints of running calls on to Redis.

use super::state::Dispatcher;
use super::table::MissingEntry;
use crate::admission::JobId;
use crate::store::CheckpointWrite;
use crate::worker::checkpoints;

impl Dispatcher {
    /// The checkpoints that are new go to Redis together, in one call.
    pub(super) fn save_checkpoints(&mut self) -> Result<(), MissingEntry> {
        let calls: Vec<_> = self.calls.iter().map(|(&first, _)| first).collect();
        calls.into_iter().try_for_each(|first| self.save_checkpoint(first))
    }

    /// Saves the checkpoint of the call whose `first` job this is, if it is new. A call is stopped if it has given one
    /// that cannot be saved.
    pub(super) fn save_checkpoint(&mut self, first: JobId) -> Result<(), MissingEntry> {
        let call = self.calls.get_mut(first)?;
        let Some(checkpoint) = call.handler.status.take_new_checkpoint() else { return Ok(()) };
        let job = self.jobs.get_mut(first)?;
        let settings = job.settings().ok_or(MissingEntry("config of a running job"))?;
        let (has_lease, has_id) = (call.group.is_some(), !job.has_generated_id);
        if let Err(failure) = checkpoints::validate(&checkpoint, settings, has_lease, has_id) {
            call.handler.fail_for_checkpoint(failure, self.now);
            return Ok(());
        }
        // The job has got further than before, so it is not one that crashes its replica at the same point each time.
        if let Some(history) = job.crash_history.take() {
            self.shared.crash_guard.clear_in_background(history);
        }
        job.checkpoint_name = job.checkpoint_name.take().or_else(|| checkpoints::name_of(job));
        let (name, group) = (job.checkpoint_name.as_ref().zip(call.group))
            .ok_or(MissingEntry("id or lease of a job with a checkpoint"))?;
        let progress = call.handler.status.progress();
        let write =
            CheckpointWrite::new(job.name().unwrap_or_default(), name, &checkpoint, progress);
        self.locks()?.save_checkpoint(group, write);
        Ok(())
    }
}
