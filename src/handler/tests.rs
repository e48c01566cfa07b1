//! Handlers called as the worker calls them, with real children.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use serde_json::json;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, timeout};

use super::*;
use crate::job::{Done, Message, Reply};

/// Answers each job with the child's process id, and exits on a payload of `"crash"`.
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

async fn soon<T>(future: impl Future<Output = T>) -> T {
    timeout(Duration::from_secs(30), future).await.expect("waited 30 s")
}

async fn call(handler: &Handler, body: &str) -> HandlerResult {
    soon(handler.ready()).await;
    soon(handler.call(document(body.as_bytes()), watch::channel(None).1)).await
}

fn result(ending: HandlerResult) -> String {
    match ending {
        HandlerResult::Replied(Reply::Done(done)) => done.result.unwrap().get().to_owned(),
        other => panic!("{other:?}"),
    }
}

fn retried(ending: HandlerResult) -> String {
    match ending {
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
    let ending = soon(handler.call(claimed, watch::channel(None).1)).await;
    assert_eq!(result(ending), r#""a-claim""#);
    assert_eq!(result(call(&handler, "1").await), "null");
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
        result(call(&handler, "1").await),
        result(call(&handler, "2").await),
        result(call(&handler, "3").await),
    ];
    assert!(pids[0] == pids[1] && pids[1] != pids[2], "{pids:?}");
    handler.shut_down().await;
}

#[tokio::test]
async fn a_crash_fails_the_job_that_was_read_but_not_the_one_behind_it() {
    let handler = shell("process", ECHO, ", in_flight = 2");
    let (first, second) = tokio::join!(biased; call(&handler, "\"crash\""), call(&handler, "1"));
    assert_eq!(
        retried(first),
        "the child exited with code 3 before it replied; its last output: oops"
    );
    assert!(matches!(second, HandlerResult::Unavailable), "{second:?}");
    result(call(&handler, "1").await);
}

#[tokio::test]
async fn a_child_that_dies_at_start_up_fails_no_job() {
    let handler = shell("process", "exit 1", "");
    while handler.is_up() {
        let ending = soon(handler.call(document(b"1"), watch::channel(None).1)).await;
        assert!(matches!(ending, HandlerResult::Unavailable), "{ending:?}");
    }
}

#[tokio::test]
async fn an_endless_reply_is_refused_by_its_bound() {
    for start in [r#"{"seq":1,"outcome":"done","result":""#, r#"{"result":""#] {
        let script = format!(r"read -r job; printf '{start}'; yes | tr -d '\n'");
        for (kind, more) in [("process", ""), ("exec", ", input = 'job'")] {
            let ending = format!("{:?}", call(&shell(kind, &script, more), "1").await);
            assert!(
                ending.contains("bounds.reply (1KiB)") && !ending.contains("Retry"),
                "{ending}"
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
        let (ending, ()) =
            soon(async { tokio::join!(handler.call(document(b"1"), stopped), stopping) }).await;
        assert!(matches!(ending, HandlerResult::Stopped { .. }), "{kind}: {ending:?}");
    }
}

#[tokio::test]
async fn a_rust_handler_rejects_a_wrong_payload_and_retries_errors_and_panics() {
    let rust = Handlers::new().with("work", |job: Job<String>| async move {
        assert!(job.payload != "panic", "as asked");
        Ok(Done::new().result(&job.payload.parse::<u8>()?)?)
    });
    let handler = start("", &rust).unwrap();
    assert_eq!(retried(call(&handler, "\"panic\"").await), "the handler panicked: as asked");
    assert_eq!(retried(call(&handler, "\"x\"").await), "invalid digit found in string");
    assert_eq!(result(call(&handler, "\"5\"").await), "5");
    for body in ["5", "not JSON"] {
        assert!(matches!(call(&handler, body).await, HandlerResult::Replied(Reply::Reject { .. })));
    }
}

#[tokio::test]
async fn a_plain_rust_job_takes_any_body() {
    let rust = Handlers::new()
        .with("work", |job: Job| async move { Ok(Done::new().result(&job.body())?) });
    assert_eq!(result(call(&start("", &rust).unwrap(), "ab").await), "[97,98]");
}

#[tokio::test]
async fn a_rust_handler_that_blocks_leaves_its_caller_running_and_is_dropped_before_it_counts_as_stopped()
 {
    #[derive(Default)]
    struct Scene {
        started: Notify,
        released: AtomicBool,
    }
    let scene = Arc::new(Scene::default());
    let shared = Arc::clone(&scene);
    let rust = Handlers::new().with("work", move |_: Job| {
        let scene = Arc::clone(&shared);
        async move {
            scene.started.notify_one();
            while !scene.released.load(Ordering::SeqCst) {
                std::thread::sleep(Duration::from_millis(1));
            }
            std::future::pending().await
        }
    });
    let handler = start("", &rust).unwrap();
    let (stop, stopped) = watch::channel(None);
    let stopping = async {
        scene.started.notified().await;
        stop.send_replace(Some(Instant::now()));
        tokio::task::yield_now().await;
        scene.released.store(true, Ordering::SeqCst);
    };
    let calling =
        async { (handler.call(document(b"1"), stopped).await, Arc::strong_count(&scene)) };
    let ((ending, holders), ()) = soon(async { tokio::join!(calling, stopping) }).await;
    assert!(matches!(ending, HandlerResult::Stopped { .. }), "{ending:?}");
    assert_eq!(holders, 2, "only the test and the closure");
}
