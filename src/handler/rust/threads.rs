//! The Rust handlers' own runtime. On the daemon's, a few that block would stop renewals and heartbeats.

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::runtime::{self, Handle, Runtime};
use tokio::sync::{mpsc, oneshot};
use tokio::task::yield_now;

type Task = BoxFuture<'static, ()>;

pub(super) struct Threads {
    tasks: mpsc::UnboundedSender<Task>,
    runtime: Option<Runtime>,
}

impl Threads {
    /// Must be called on the daemon's runtime.
    pub fn start() -> std::io::Result<Self> {
        let runtime =
            runtime::Builder::new_multi_thread().thread_name("handler").enable_all().build()?;
        let (tasks, waiting) = mpsc::unbounded_channel();
        tokio::spawn(ferry(waiting, runtime.handle().clone()));
        Ok(Self { tasks, runtime: Some(runtime) })
    }

    /// Runs `work` on these threads, for as long as it is awaited. `None` if it panics.
    pub fn run<T: Send + 'static, W: Future<Output = T> + Send + 'static>(
        &self,
        work: W,
    ) -> impl Future<Output = Option<T>> + use<T, W> {
        let (mut reply, output) = oneshot::channel();
        let task = async move {
            let output = tokio::select! {
                biased;
                output = work => output,
                () = reply.closed() => return,
            };
            let _ = reply.send(output);
        };
        let _ = self.tasks.send(task.boxed());
        output.map(Result::ok)
    }
}

/// Takes over together the tasks that are ready together: waking a thread costs more than a fast job.
async fn ferry(mut waiting: mpsc::UnboundedReceiver<Task>, threads: Handle) {
    while let Some(first) = waiting.recv().await {
        yield_now().await;
        let others: Vec<Task> = std::iter::from_fn(|| waiting.try_recv().ok()).collect();
        if others.is_empty() {
            threads.spawn(first);
        } else {
            threads.spawn(async {
                for task in std::iter::once(first).chain(others) {
                    tokio::spawn(task);
                }
            });
        }
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        // A plain drop would wait for a handler that blocks, and panics inside another runtime.
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}
