//! Runs the real script in a real Redis, on a clock that the test moves, so that a seed always gives
//! the same run.

use std::time::{SystemTime, UNIX_EPOCH};

use redis::{Commands, Connection, Script};

use super::Verdict;
use super::operations::{Action, TestOperation};
use crate::job::random_id;
use crate::store::error::FORMAT;
use crate::store::script::call::ScriptCall;
use crate::store::script::reply::{AnswerKind, ScriptAnswer, ScriptReply, decode};

/// The test's clock starts this far ahead of Redis's, so Redis expires none of its leases itself.
const HEAD_START_SECONDS: u64 = 3600;

const EPOCH: &str = "1";

/// Does what Redis would have done by the time ARGV[2] to the keys that expire after ARGV[1].
const EXPIRE: &str = r#"
    for _, key in ipairs(redis.call("SMEMBERS", KEYS[1])) do
      local time = redis.call("PEXPIRETIME", key)
      if time >= tonumber(ARGV[1]) and time < tonumber(ARGV[2]) then redis.call("DEL", key) end
    end"#;

/// Channels and their messages.
type Published = Vec<(String, Vec<u8>)>;

pub struct Table {
    redis: Connection,
    script: Script,
    prefix: String,
    start: u64,
    /// The test's clock, in milliseconds.
    pub now: u64,
    /// The lines that the last call left for the next.
    pub unfinished: Vec<String>,
}

pub struct Observed {
    /// The answers, in the order in which the script ran their operations.
    pub answers: Vec<(TestOperation, ScriptAnswer)>,
    /// The notices for every session.
    pub notices: Vec<ScriptAnswer>,
    /// The announced keys, with their new values.
    pub announced: Vec<(String, String)>,
}

impl Table {
    pub fn open(source: &str) -> Self {
        let url = std::env::var("LEASEHOLD_TEST_REDIS_URL")
            .expect("LEASEHOLD_TEST_REDIS_URL must name a Redis; scripts/test starts one");
        let mut redis =
            redis::Client::open(url).unwrap().get_connection().expect("Redis is not up");
        let seconds = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs();
        let start = (seconds + HEAD_START_SECONDS) * 1000;
        let script = Script::new(&[include_str!("clock.lua"), source].concat());
        script.load(&mut redis).unwrap();
        let prefix = format!("{{test-{}}}:", random_id());
        let meta = [("format", FORMAT), ("epoch", EPOCH), ("places_since", EPOCH)];
        let () = redis.hset_multiple(format!("{prefix}meta"), &meta).unwrap();
        Self { redis, script, prefix, start, now: start, unfinished: Vec::new() }
    }

    fn key(&self, name: &str) -> String {
        [&self.prefix, name].concat()
    }

    /// Makes one call, and returns its reply and what it has published.
    pub fn run_call(
        &mut self,
        session: &str,
        fill: impl FnOnce(&mut ScriptCall),
    ) -> Verdict<(ScriptReply, Published)> {
        let mut call = self.script.key(self.key("meta"));
        let mut script_call = ScriptCall::new(&self.prefix);
        fill(&mut script_call);
        call.key(self.now)
            .arg(FORMAT)
            .arg(session)
            .arg(1 << 20)
            .arg(script_call.finish(&self.unfinished))
            .arg((EPOCH, 0));
        let (list, mut commands) = (self.key("meta:published"), redis::pipe());
        commands.invoke_script(&call).lrange(&list, 0, -1).del(&list).ignore();
        let (reply, published): (Vec<u8>, Published) =
            commands.query(&mut self.redis).map_err(|error| format!("Lua failed: {error}"))?;
        let mut reply: ScriptReply = decode(&reply).unwrap();
        self.unfinished = std::mem::take(&mut reply.unfinished);
        match reply.answers.iter().find(|answer| answer.is == AnswerKind::Refused) {
            Some(refused) => Err(format!("Lua failed: {}", refused.error)),
            None => Ok((reply, published)),
        }
    }

    pub fn run(&mut self, session: &str, calls: &[TestOperation]) -> Verdict<Observed> {
        let (mut reply, published) = self.run_call(session, |script_call| {
            calls.iter().for_each(|call| call.add_to(script_call))
        })?;
        let mut notices = std::mem::take(&mut reply.notices);
        let answers = in_order(calls, reply);

        let mut announced = Vec::new();
        for (channel, message) in published {
            match channel[self.prefix.len()..].split_once(':').unwrap() {
                ("changed", key) => {
                    announced.push((key.to_owned(), String::from_utf8(message).unwrap()));
                }
                (_, session) => {
                    let sent: Vec<ScriptAnswer> = decode(&message).unwrap();
                    assert!(sent.iter().all(|notice| notice.owner.starts_with(session)));
                    notices.extend(sent);
                }
            }
        }
        Ok(Observed { answers, notices, announced })
    }

    pub fn pass(&mut self, milliseconds: u64) {
        self.now += milliseconds;
        let mut expire = redis::cmd("EVAL");
        expire.arg(EXPIRE).arg(1).arg(self.key("meta:named")).arg(self.start).arg(self.now);
        expire.exec(&mut self.redis).unwrap();
    }

    /// The keys that exist, each with whether it will expire.
    pub fn keys(&mut self) -> Vec<(String, bool)> {
        let named: Vec<String> = self.redis.smembers(self.key("meta:named")).unwrap();
        let describe = |key: String| {
            let life: i64 = self.redis.pttl(&key).unwrap();
            (life != -2).then(|| (key[self.prefix.len()..].to_owned(), life >= 0))
        };
        named.into_iter().filter_map(describe).collect()
    }

    pub fn field(&mut self, hash: &str, field: &str) -> Option<String> {
        self.redis.hget(self.key(hash), field).unwrap()
    }

    pub fn stored_requests(&mut self, session: &str) -> usize {
        self.redis.hlen(self.key(&format!("session:{session}"))).unwrap()
    }
}

impl Drop for Table {
    fn drop(&mut self) {
        let index = self.key("meta:named");
        let named: Vec<String> = self.redis.smembers(&index).unwrap_or_default();
        let ours = [index, self.key("meta:published")];
        let _ = redis::cmd("DEL").arg(&ours).arg(named).exec(&mut self.redis);
    }
}

/// Sorts the answers as the script ran them: commits first and new requests last, and of each sort the
/// uncontended ones before the others.
fn in_order(calls: &[TestOperation], reply: ScriptReply) -> Vec<(TestOperation, ScriptAnswer)> {
    let nth = |number: usize, is_of_kind: fn(&Action) -> bool| {
        calls.iter().filter(|call| is_of_kind(&call.action)).nth(number - 1).unwrap().clone()
    };
    let committed = reply.committed.iter().map(|&number| {
        let call = nth(number, |action| matches!(action, Action::Commit { .. }));
        (call, ScriptAnswer::committed())
    });
    let mut state = reply.state.into_iter();
    let granted = reply.granted.iter().zip(reply.tokens).map(|(&number, token)| {
        let call = nth(number, |action| matches!(action, Action::Acquire));
        let state = state.by_ref().take(call.spec.keys.len()).collect();
        (call, ScriptAnswer::granted(token, state))
    });
    let (acquires, others): (Vec<_>, Vec<_>) = (reply.answers.into_iter())
        .map(|answer| {
            (calls.iter().find(|call| call.owner == answer.owner).unwrap().clone(), answer)
        })
        .partition(|(call, _)| matches!(call.action, Action::Acquire));
    let answers = Vec::from_iter(committed.chain(others).chain(granted).chain(acquires));
    assert_eq!(answers.len(), calls.len());
    answers
}
