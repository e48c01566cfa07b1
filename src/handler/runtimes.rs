//! The Tokio runtimes on which handlers are called. On the daemon's own runtime, a function that
//! blocks, a large document or a child process that prints without end would hold up lease renewals and
//! heartbeats.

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

/// A program's runtimes for handlers. Each is started when a handler first needs it. The methods
/// must be called on the daemon's runtime, where they spawn the task of `start_forwarding`.
#[derive(Default)]
pub(super) struct HandlerRuntimes {
    rust: Mutex<Option<Arc<HandlerRuntime>>>,
    io: Mutex<Vec<Arc<HandlerRuntime>>>,
}

impl HandlerRuntimes {
    /// Returns the runtime for Rust handlers. Those may block, so they share no thread with the
    /// code that must stop another handler's child process in time.
    pub fn for_rust(&self) -> io::Result<Arc<HandlerRuntime>> {
        let mut rust = self.rust.lock();
        if let Some(started) = &*rust {
            return Ok(Arc::clone(started));
        }
        Ok(Arc::clone(rust.insert(HandlerRuntime::multi_threaded()?)))
    }

    /// Returns a single-threaded runtime for a `process`, `exec` or `http` handler, taking the
    /// runtimes in turn. A handler keeps to one thread, so its jobs reach it in the order in which
    /// they were started.
    pub fn for_io(&self) -> io::Result<Arc<HandlerRuntime>> {
        let cpus = std::thread::available_parallelism().map_or(1, usize::from);
        let mut io = self.io.lock();
        let is_full = io.len() >= (cpus / 2).clamp(1, MAX_IO_THREADS);
        let chosen = if is_full { io.remove(0) } else { HandlerRuntime::single_threaded()? };
        io.push(Arc::clone(&chosen));
        Ok(chosen)
    }
}

/// A runtime apart from the daemon's.
pub(super) struct HandlerRuntime {
    tasks: mpsc::UnboundedSender<Task>,
    handle: Handle,
    /// The runtime, if it is multi-threaded. A single-threaded one is owned by its thread.
    multi_threaded: Option<runtime::Runtime>,
    /// Dropping this sender ends the thread of a single-threaded runtime.
    _stop_thread: Option<oneshot::Sender<()>>,
}

impl HandlerRuntime {
    fn multi_threaded() -> io::Result<Arc<Self>> {
        let runtime =
            runtime::Builder::new_multi_thread().thread_name("handler").enable_all().build()?;
        let handle = runtime.handle().clone();
        let tasks = start_forwarding(handle.clone());
        Ok(Arc::new(Self { tasks, handle, multi_threaded: Some(runtime), _stop_thread: None }))
    }

    fn single_threaded() -> io::Result<Arc<Self>> {
        let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
        let handle = runtime.handle().clone();
        let (stop_thread, stopped) = oneshot::channel();
        std::thread::Builder::new().name("handler-io".into()).spawn(move || {
            let _ = runtime.block_on(stopped);
        })?;
        let tasks = start_forwarding(handle.clone());
        Ok(Arc::new(Self { tasks, handle, multi_threaded: None, _stop_thread: Some(stop_thread) }))
    }

    pub fn enter(&self) -> EnterGuard<'_> {
        self.handle.enter()
    }

    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        let _ = self.tasks.send(task.boxed());
    }
}

/// Returns a channel whose tasks are spawned on `target`. Tasks that are ready together are passed
/// on together, because waking a thread costs more than a fast job.
fn start_forwarding(target: Handle) -> mpsc::UnboundedSender<Task> {
    let (tasks, mut waiting) = mpsc::unbounded_channel::<Task>();
    tokio::spawn(async move {
        while let Some(first) = waiting.recv().await {
            let others: Vec<Task> = std::iter::from_fn(|| waiting.try_recv().ok()).collect();
            if others.is_empty() {
                target.spawn(first);
            } else {
                target.spawn(async {
                    for task in std::iter::once(first).chain(others) {
                        tokio::spawn(task);
                    }
                });
            }
        }
    });
    tasks
}

impl Drop for HandlerRuntime {
    fn drop(&mut self) {
        // A plain drop would wait for a handler that blocks, and panics inside another runtime.
        if let Some(runtime) = self.multi_threaded.take() {
            runtime.shutdown_background();
        }
    }
}
