//! Tests that call handlers as the worker does, with real child processes.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use serde_json::json;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, timeout};

use super::*;
use crate::job::{Done, Message, Reply};

/// A script that answers each job with its process id, and exits on a payload of `"crash"`.
const ECHO: &str = r#"while read -r job; do
    case $job in *crash*) echo oops >&2; exit 3;; esac
    seq=${job#*:}; echo "{\"seq\":${seq%%,*},\"outcome\":\"done\",\"result\":$$}"
done"#;

pub(super) fn document(body: &[u8]) -> JobDocument {
    JobDocument {
        has_own_id: false,
        job: "work".into(),
        queue: "q".into(),
        id: "id-1".into(),
        attempt: 1,
        fence: None,
        claim: None,
        message: Arc::new(Message { body: body.to_vec(), ..Message::default() }),
        keys: Arc::default(),
        state: Vec::new(),
        deadline: SystemTime::now(),
        traceparent: None,
        children: None,
        checkpoint: None,
        status: Arc::default(),
        jobs: Vec::new(),
    }
}

fn start(job_keys: &str, rust: &Handlers) -> Result<Handler, ConfigError> {
    let config =
        Config::from_toml(&format!("bounds.reply = '1KiB'\n[jobs.work]\nqueue = 'q'\n{job_keys}"))?;
    Handler::start("work", &config, rust)
}

fn shell(kind: &str, script: &str, more: &str) -> Handler {
    let keys =
        format!("handler = {{ kind = '{kind}', command = ['sh', '-c', {}]{more} }}", json!(script));
    start(&keys, &Handlers::new()).unwrap()
}

async fn within_30_s<T>(future: impl Future<Output = T>) -> T {
    timeout(Duration::from_secs(30), future).await.expect("waited 30 s")
}

async fn call(handler: &Handler, body: &str) -> HandlerResult {
    within_30_s(handler.ready()).await;
    within_30_s(handler.call(document(body.as_bytes()), watch::channel(None).1)).await
}

fn done_result(result: HandlerResult) -> String {
    match result {
        HandlerResult::Replied(Reply::Done(done)) => done.result.unwrap().get().to_owned(),
        other => panic!("{other:?}"),
    }
}

fn retry_error(result: HandlerResult) -> String {
    match result {
        HandlerResult::Replied(Reply::Retry { error, .. }) => error,
        other => panic!("{other:?}"),
    }
}

#[test]
fn the_last_write_of_a_key_decides_its_expiry() {
    let brief = |done: Done, key| done.set_with_expiry(key, &1, Some(Duration::ZERO)).unwrap();
    let done = brief(brief(Done::new(), "a"), "b").set("a", &2).unwrap();
    assert_eq!(done.state_expiry, [("b".to_owned(), Some(Duration::from_millis(1)))].into());
}

#[tokio::test]
async fn a_rust_handler_is_given_the_claim_of_its_run() {
    let echo = |job: Job| async move { Ok(Done::new().result(&job.claim())?) };
    let handler = start("", &Handlers::new().with("work", echo)).unwrap();
    let claimed = JobDocument { claim: Some("a-claim".into()), ..document(b"1") };
    let result = within_30_s(handler.call(claimed, watch::channel(None).1)).await;
    assert_eq!(done_result(result), r#""a-claim""#);
    assert_eq!(done_result(call(&handler, "1").await), "null");
}

#[tokio::test]
async fn a_job_needs_exactly_one_handler_and_a_command_that_exists() {
    let rust = Handlers::new().with("work", |_: Job| async { Ok(Done::new()) });
    let error = |keys, rust| start(keys, rust).err().unwrap().to_string();
    let (none, missing) =
        (Handlers::new(), "handler = { kind = 'exec', command = ['no-such-program'] }");
    assert!(error("", &none).starts_with("jobs.work.handler: is missing"));
    assert!(error(missing, &rust).starts_with("jobs.work.handler: this program also has"));
    assert!(error(missing, &none).contains("\"no-such-program\" is not found"));
}

#[tokio::test]
async fn a_child_is_kept_until_it_has_done_max_jobs() {
    let handler = shell("process", ECHO, ", max_jobs = 2");
    let pids = [
        done_result(call(&handler, "1").await),
        done_result(call(&handler, "2").await),
        done_result(call(&handler, "3").await),
    ];
    assert!(pids[0] == pids[1] && pids[1] != pids[2], "{pids:?}");
    handler.shut_down().await;
}

#[tokio::test]
async fn a_crash_fails_the_job_that_was_read_but_not_the_one_behind_it() {
    let handler = shell("process", ECHO, ", in_flight = 2");
    let (first, second) = tokio::join!(biased; call(&handler, "\"crash\""), call(&handler, "1"));
    assert_eq!(
        retry_error(first),
        "the child exited with code 3 before it replied; its last output: oops"
    );
    assert!(matches!(second, HandlerResult::Unavailable), "{second:?}");
    done_result(call(&handler, "1").await);
}

#[tokio::test]
async fn a_child_that_dies_at_start_up_fails_no_job() {
    let handler = shell("process", "exit 1", "");
    while handler.is_up() {
        let result = within_30_s(handler.call(document(b"1"), watch::channel(None).1)).await;
        assert!(matches!(result, HandlerResult::Unavailable), "{result:?}");
    }
}

#[tokio::test]
async fn an_endless_reply_is_refused_by_its_bound() {
    for start in [r#"{"seq":1,"outcome":"done","result":""#, r#"{"result":""#] {
        let script = format!(r"read -r job; printf '{start}'; yes | tr -d '\n'");
        for (kind, more) in [("process", ""), ("exec", ", input = 'job'")] {
            let result = format!("{:?}", call(&shell(kind, &script, more), "1").await);
            assert!(
                result.contains("bounds.reply (1KiB)") && !result.contains("Retry"),
                "{result}"
            );
        }
    }
}

#[tokio::test]
async fn force_comes_sooner_when_the_stop_moves_earlier() {
    for kind in ["process", "exec"] {
        let folder = tempfile::tempdir().unwrap();
        let script =
            "trap 'touch termed' TERM; read -r job; touch started; while :; do sleep 1; done";
        let handler = shell(kind, script, &format!(", dir = {}", json!(folder.path())));
        let (stop, stopped) = watch::channel(None);
        let stopping = async {
            for (file, grace) in [("started", 3600), ("termed", 0)] {
                while !folder.path().join(file).exists() {
                    tokio::time::sleep(Duration::from_millis(5)).await;
                }
                stop.send_replace(Some(Instant::now() + Duration::from_secs(grace)));
            }
        };
        let (result, ()) =
            within_30_s(async { tokio::join!(handler.call(document(b"1"), stopped), stopping) })
                .await;
        assert!(matches!(result, HandlerResult::Stopped { .. }), "{kind}: {result:?}");
    }
}

#[tokio::test]
async fn a_rust_handler_rejects_a_wrong_payload_and_retries_errors_and_panics() {
    let rust = Handlers::new().with("work", |job: Job<String>| async move {
        assert!(job.payload != "panic", "as asked");
        Ok(Done::new().result(&job.payload.parse::<u8>()?)?)
    });
    let handler = start("", &rust).unwrap();
    assert_eq!(retry_error(call(&handler, "\"panic\"").await), "the handler panicked: as asked");
    assert_eq!(retry_error(call(&handler, "\"x\"").await), "invalid digit found in string");
    assert_eq!(done_result(call(&handler, "\"5\"").await), "5");
    for body in ["5", "not JSON"] {
        assert!(matches!(call(&handler, body).await, HandlerResult::Replied(Reply::Reject { .. })));
    }
}

#[tokio::test]
async fn a_plain_rust_job_takes_any_body() {
    let rust = Handlers::new()
        .with("work", |job: Job| async move { Ok(Done::new().result(&job.body())?) });
    assert_eq!(done_result(call(&start("", &rust).unwrap(), "ab").await), "[97,98]");
}

#[tokio::test]
async fn a_rust_handler_that_blocks_leaves_its_caller_running_and_is_dropped_before_it_counts_as_stopped()
 {
    #[derive(Default)]
    struct Progress {
        started: Notify,
        released: AtomicBool,
    }
    let progress = Arc::new(Progress::default());
    let shared = Arc::clone(&progress);
    let rust = Handlers::new().with("work", move |_: Job| {
        let progress = Arc::clone(&shared);
        async move {
            progress.started.notify_one();
            while !progress.released.load(Ordering::SeqCst) {
                std::thread::sleep(Duration::from_millis(1));
            }
            std::future::pending().await
        }
    });
    let handler = start("", &rust).unwrap();
    let (stop, stopped) = watch::channel(None);
    let stopping = async {
        progress.started.notified().await;
        stop.send_replace(Some(Instant::now()));
        tokio::task::yield_now().await;
        progress.released.store(true, Ordering::SeqCst);
    };
    let calling =
        async { (handler.call(document(b"1"), stopped).await, Arc::strong_count(&progress)) };
    let ((result, holders), ()) = within_30_s(async { tokio::join!(calling, stopping) }).await;
    assert!(matches!(result, HandlerResult::Stopped { .. }), "{result:?}");
    assert_eq!(holders, 2, "only the test and the closure");
}

#[tokio::test]
async fn a_rust_handler_goes_on_from_its_checkpoint_and_defers_with_a_new_one_at_a_drain() {
    let export = |job: Job| async move {
        let row = job.checkpoint::<u64>()?.unwrap_or(0) + 1;
        job.save_checkpoint(&row)?;
        job.report_progress(row, Some(9), "rows");
        job.draining().await;
        Err(Failure::defer(Duration::ZERO).with_checkpoint(&(row, job.is_draining())))
    };
    let handler = start("", &Handlers::new().with("work", export)).unwrap();
    let checkpoint = Some(serde_json::value::to_raw_value(&4).unwrap().into());
    let document = JobDocument { checkpoint, ..document(b"1") };
    let status = document.status.clone();
    let drain = async {
        while status.progress().is_none() {
            tokio::task::yield_now().await;
        }
        assert_eq!(status.take_new_checkpoint().unwrap().get(), "5");
        handler.tell_of_drain();
    };

    let call = handler.call(document, watch::channel(None).1);
    let (result, ()) = within_30_s(async { tokio::join!(call, drain) }).await;
    assert!(matches!(result, HandlerResult::Replied(Reply::Defer { .. })));
    assert_eq!(status.take_new_checkpoint().unwrap().get(), "[5,true]");
    assert_eq!(status.progress().unwrap().to_string(), "5 of 9, rows");
}

#[tokio::test]
async fn a_rust_handler_that_returns_early_at_its_stop_is_not_done() {
    let until_stopped = |job: Job| async move {
        while job.stop_reason().is_none() {
            std::thread::yield_now();
        }
        Ok(Done::new())
    };
    let handler = start("", &Handlers::new().with("work", until_stopped)).unwrap();
    let document = document(b"1");
    document.status.set_stop_reason(crate::StopReason::Timeout);

    let result = within_30_s(handler.call(document, watch::channel(None).1)).await;
    assert!(matches!(result, HandlerResult::Stopped { .. }));
}
