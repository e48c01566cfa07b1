//! The threads on which handlers are called. On the daemon's own, a function that blocks, a large
//! document or a child that prints without end would hold up renewals and heartbeats.

use std::io;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::runtime::{self, EnterGuard, Handle};
use tokio::sync::{mpsc, oneshot};

/// `process`, `exec` and `http` handlers share one thread for every two CPUs, up to this many.
const MAX_IO_THREADS: usize = 4;

type Task = BoxFuture<'static, ()>;

/// A program's threads for handlers. Each is started when a handler first needs it, which must be
/// on the daemon's runtime.
#[derive(Default)]
pub(super) struct AllThreads {
    rust: Mutex<Option<Arc<Threads>>>,
    io: Mutex<Vec<Arc<Threads>>>,
}

impl AllThreads {
    /// Rust handlers may block, so they share no thread with the code that must stop a child in time.
    pub fn for_rust(&self) -> io::Result<Arc<Threads>> {
        let mut rust = self.rust.lock();
        Ok(Arc::clone(match &mut *rust {
            Some(threads) => threads,
            none => none.insert(Threads::one_for_each_cpu()?),
        }))
    }

    /// A handler keeps to one thread, so its jobs reach it in the order in which they were started.
    pub fn for_io(&self) -> io::Result<Arc<Threads>> {
        let cpus = std::thread::available_parallelism().map_or(1, usize::from);
        let mut io = self.io.lock();
        let is_full = io.len() >= (cpus / 2).clamp(1, MAX_IO_THREADS);
        let threads = if is_full { io.remove(0) } else { Threads::single()? };
        io.push(Arc::clone(&threads));
        Ok(threads)
    }
}

/// A runtime apart from the daemon's.
pub(super) struct Threads {
    tasks: mpsc::UnboundedSender<Task>,
    handle: Handle,
    /// Only a runtime with workers is kept here. Any other belongs to the thread that drives it.
    workers: Option<runtime::Runtime>,
    /// Dropping it ends that thread.
    _running: Option<oneshot::Sender<()>>,
}

impl Threads {
    fn one_for_each_cpu() -> io::Result<Arc<Self>> {
        let runtime =
            runtime::Builder::new_multi_thread().thread_name("handler").enable_all().build()?;
        let handle = runtime.handle().clone();
        let tasks = start_forwarding(handle.clone());
        Ok(Arc::new(Self { tasks, handle, workers: Some(runtime), _running: None }))
    }

    fn single() -> io::Result<Arc<Self>> {
        let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
        let handle = runtime.handle().clone();
        let (running, ended) = oneshot::channel();
        std::thread::Builder::new().name("handler-io".into()).spawn(move || {
            let _ = runtime.block_on(ended);
        })?;
        let tasks = start_forwarding(handle.clone());
        Ok(Arc::new(Self { tasks, handle, workers: None, _running: Some(running) }))
    }

    pub fn enter(&self) -> EnterGuard<'_> {
        self.handle.enter()
    }

    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        let _ = self.tasks.send(task.boxed());
    }
}

/// Tasks that are ready together are passed on together: waking a thread costs more than a fast job.
fn start_forwarding(threads: Handle) -> mpsc::UnboundedSender<Task> {
    let (tasks, mut waiting) = mpsc::unbounded_channel::<Task>();
    tokio::spawn(async move {
        while let Some(first) = waiting.recv().await {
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
    });
    tasks
}

impl Drop for Threads {
    fn drop(&mut self) {
        // A plain drop would wait for a handler that blocks, and panics inside another runtime.
        if let Some(runtime) = self.workers.take() {
            runtime.shutdown_background();
        }
    }
}
