//! The public Rust API, against the RabbitMQ and Redis that `scripts/test` starts.

#![allow(clippy::unwrap_used, clippy::expect_used)]

use std::time::Duration;

use leasehold::{Batch, Client, Config, Daemon, Done, ErrorKind, Failure, Handlers, Job};
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};

const PATIENCE: Duration = Duration::from_secs(60);

fn server(variable: &str) -> String {
    std::env::var(variable).expect("a server's URL is not set; scripts/test starts the servers")
}

/// A namespace and a queue of one test's own, with one job, `work`, that writes the key `total`.
struct Fleet {
    name: String,
}

impl Fleet {
    fn new() -> Self {
        Self { name: format!("library-{:x}", fastrand::u64(..)) }
    }

    fn config(&self) -> Config {
        self.config_with("")
    }

    /// `more` goes on in the section of `work`.
    fn config_with(&self, more: &str) -> Config {
        let (amqp, redis) = (server("LEASEHOLD_TEST_AMQP_URL"), server("LEASEHOLD_TEST_REDIS_URL"));
        let name = &self.name;
        let text = format!(
            r#"
            namespace = "{name}"
            amqp.url = "{amqp}"
            redis.url = "{redis}"
            admin.listen = "127.0.0.1:0"
            [jobs.work]
            queue = "{name}"
            write = ["total"]
            retry = {{ attempts = 2, delay = "100ms" }}
            {more}
            "#
        );
        Config::from_toml(&text).unwrap()
    }

    fn client(&self) -> Client {
        Client::new(self.config())
    }

    /// Runs a daemon for as long as `test` lasts, and then drains it.
    async fn serve(&self, handlers: Handlers, test: impl Future<Output = ()>) {
        let daemon = Daemon::new(self.config()).handlers(handlers);
        timeout(PATIENCE, daemon.run_until(test)).await.expect("the test is stuck").unwrap();
    }

    /// As a restart of Redis would.
    fn lose_redis_keys(&self) {
        let redis = redis::Client::open(server("LEASEHOLD_TEST_REDIS_URL")).unwrap();
        let script =
            "for _, key in ipairs(redis.call('KEYS', ARGV[1])) do redis.call('DEL', key) end";
        let mut delete = redis::cmd("EVAL");
        delete.arg(script).arg(0).arg(format!("{{{}}}:*", self.name));
        delete.exec(&mut redis.get_connection().unwrap()).unwrap();
    }
}

async fn add(job: Job<i64>) -> Result<Done, Failure> {
    let total = job.state::<i64>("total")?.unwrap_or(0) + job.payload;
    Ok(Done::new().set("total", &total)?.result(&total)?)
}

#[tokio::test]
async fn a_rust_handler_changes_state_once_for_each_id() {
    let fleet = Fleet::new();
    let client = fleet.client();
    let test = async {
        client.set_state("total", &100).await.unwrap();
        let add_five = |id| client.job("work", &5).unwrap().id(id).wait::<i64>();
        assert_eq!(add_five("first").await.unwrap(), 105);
        assert_eq!(add_five("first").await.unwrap(), 105);
        assert_eq!(add_five("second").await.unwrap(), 110);
    };
    fleet.serve(Handlers::new().with("work", add), test).await;

    assert_eq!(client.state("total").await.unwrap(), Some(110));
    assert_eq!(client.result("work", "first").await.unwrap(), Some(105));
    client.delete_state("total").await.unwrap();
    assert_eq!(client.state::<i64>("total").await.unwrap(), None);
}

#[tokio::test]
async fn rust_handlers_fan_out_into_a_batch_and_hear_how_each_child_ended() {
    let fleet = Fleet::new();
    let queue = format!("queue = '{}'", fleet.name);
    let config = fleet.config_with(&format!(
        "batch = {{ size = 4, wait = '30s' }}
        [jobs.split]\n{queue}\ntype = 'split'\n[jobs.report]\n{queue}\ntype = 'report'"
    ));
    let (reports, mut reported) = mpsc::unbounded_channel();
    let handlers = Handlers::new()
        .with("split", |job: Job<Vec<i64>>| async move {
            let done = job.payload.iter().try_fold(Done::new(), |done, n| done.enqueue("work", n));
            Ok(done?.then("report", &())?)
        })
        .with_batch("work", |batch: Batch<i64>| async move {
            let (mut total, mut done) = (batch.state("total")?.unwrap_or(0), Done::new());
            for (index, job) in batch.jobs.iter().enumerate() {
                match job.payload {
                    ..0 => done = done.fail(index, Failure::reject("negative")),
                    number => total += number,
                }
            }
            Ok(done.set("total", &total)?.results(batch.jobs.iter().map(|job| 2 * job.payload))?)
        })
        .with("report", move |job: Job| {
            reports.send(job.children::<i64>().unwrap()).unwrap();
            async { Ok(Done::new()) }
        });
    let client = Client::new(config.clone());
    let test = async {
        client.job("split", &[1, -2, 3, 4]).unwrap().enqueue().await.unwrap();
        let children = reported.recv().await.unwrap();
        let endings: Vec<_> = children.iter().map(|it| (it.outcome.as_str(), it.result)).collect();
        assert_eq!(
            endings,
            [("done", Some(2)), ("dead", None), ("done", Some(6)), ("done", Some(8))]
        );
    };
    let daemon = Daemon::new(config).handlers(handlers);
    timeout(PATIENCE, daemon.run_until(test)).await.expect("the test is stuck").unwrap();
    assert_eq!(client.state("total").await.unwrap(), Some(8));
}

#[tokio::test]
async fn a_panic_costs_an_attempt_and_frees_the_keys() {
    let fleet = Fleet::new();
    let client = fleet.client();
    let handlers = Handlers::new().with("work", |job: Job<u32>| async move {
        assert!(job.attempt() > job.payload, "out of luck");
        Ok(Done::new().result(&job.attempt())?)
    });
    let test = async {
        let panicking = |times| client.job("work", &times).unwrap().wait::<u32>();
        let death = panicking(2).await.unwrap_err();
        assert_eq!(death.kind(), ErrorKind::Dead);
        assert!(death.to_string().contains("out of luck"), "{death}");
        assert_eq!(panicking(1).await.unwrap(), 2);
    };
    fleet.serve(handlers, test).await;
}

#[tokio::test]
async fn shutdown_lets_a_running_job_commit() {
    let fleet = Fleet::new();
    let client = fleet.client();
    let (started, mut starts) = mpsc::unbounded_channel();
    let handlers = Handlers::new().with("work", move |job: Job<i64>| {
        started.send(()).unwrap();
        async {
            sleep(Duration::from_millis(500)).await;
            add(job).await
        }
    });
    client.job("work", &7).unwrap().enqueue().await.unwrap();

    fleet.serve(handlers, async { starts.recv().await.unwrap() }).await;

    assert_eq!(client.state("total").await.unwrap(), Some(7));
}

#[tokio::test]
async fn a_guard_keeps_jobs_out_until_it_is_dropped() {
    let fleet = Fleet::new();
    let client = fleet.client();
    let test = async {
        let guard = client.lock().read("total").acquire().await.unwrap();
        let mut job = Box::pin(client.job("work", &1).unwrap().wait::<i64>());
        // A reader is turned away only once the job stands in line.
        let job_waits = async {
            while client.lock().read("total").timeout(Duration::ZERO).acquire().await.is_ok() {
                sleep(Duration::from_millis(20)).await;
            }
        };
        tokio::select! {
            ended = &mut job => unreachable!("the job ended under a reader: {ended:?}"),
            () = job_waits => assert_eq!(client.state::<i64>("total").await.unwrap(), None),
        }
        drop(guard);
        assert_eq!(job.await.unwrap(), 1);
    };
    fleet.serve(Handlers::new().with("work", add), test).await;
}

#[tokio::test]
async fn a_guard_outlasts_its_lease_and_a_waiter_that_times_out_leaves_the_line() {
    let client = Fleet::new().client();
    let lease = Duration::from_secs(2);
    let first = client.lock().write("k").lease(lease).acquire().await.unwrap();

    let late = client.lock().write("k").timeout(2 * lease).acquire().await.unwrap_err();
    assert_eq!(late.kind(), ErrorKind::TimedOut);

    let fence = first.fence();
    first.release().await;
    let second = client.lock().write("k").timeout(Duration::ZERO).acquire().await.unwrap();
    assert!(second.fence() > fence);
}

#[tokio::test]
async fn a_guard_learns_that_its_lease_is_lost() {
    let fleet = Fleet::new();
    let client = fleet.client();
    let guard = client.lock().write("k").lease(Duration::from_secs(2)).acquire().await.unwrap();
    assert!(timeout(Duration::from_millis(700), guard.lost()).await.is_err());

    fleet.lose_redis_keys();

    timeout(PATIENCE, guard.lost()).await.expect("the loss went unnoticed");
}

#[tokio::test]
async fn mistakes_are_refused_as_invalid() {
    let fleet = Fleet::new();
    let client = fleet.client();
    client.set_state("word", "five").await.unwrap();
    let stray = Handlers::new().with("work", add).with("stray", add);

    let errors = [
        client.job("unknown", &1).err(),
        client.job("work", &1).unwrap().id("").enqueue().await.err(),
        client.state::<i64>("word").await.err(),
        client.lock().acquire().await.err(),
        client.lock().write("k").lease(Duration::ZERO).acquire().await.err(),
        Daemon::new(fleet.config()).run_until(async {}).await.err(),
        Daemon::new(fleet.config()).handlers(stray).run_until(async {}).await.err(),
    ];

    assert_eq!(errors.map(|error| error.map(|error| error.kind())), [Some(ErrorKind::Invalid); 7]);
}

#[tokio::test]
async fn the_daemon_and_the_client_can_be_spawned() {
    let fleet = Fleet::new();
    let client = fleet.client();
    let using = tokio::spawn(async move {
        let guard = client.lock().write("total").acquire().await.unwrap();
        let job = client.job("work", &2).unwrap().id("spawned");
        job.enqueue().await.unwrap();
        tokio::select! {
            biased;
            () = guard.lost() => panic!("the lease was lost"),
            () = async {} => guard.release().await,
        }
        client.set_state("other", &1).await.unwrap();
        client.delete_state("other").await.unwrap();
        client.job("work", &3).unwrap().wait::<i64>().await.unwrap();
        client.result::<i64>("work", "unknown").await.unwrap();
        let other = client.state::<i64>("other").await.unwrap();
        client.close().await;
        other
    });
    let daemon = Daemon::new(fleet.config()).handlers(Handlers::new().with("work", add));
    let serving = tokio::spawn(daemon.run_until(async { assert_eq!(using.await.unwrap(), None) }));

    timeout(PATIENCE, serving).await.expect("the test is stuck").unwrap().unwrap();
}
