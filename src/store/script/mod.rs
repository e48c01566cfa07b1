//! Assembles the scripts that consist of several Lua files, and lists the Redis commands that we use.
//!
//! The lock table is the main script. Its Lua files lie in the folders of their features. This folder has the common
//! part:
//!
//! - `call/` builds a call, `call.lua` runs it, and `reply.rs` decodes the reply.
//! - `context.lua` has what every Lua file needs of the call.
//! - `operations.lua` and `data.lua` dispatch the call's operations. An operation that belongs to no lock
//!   request names what it does in its *verb*.
//! - `upkeep.lua` deletes what has expired, and `migration.lua` converts a namespace of format 1.

pub(super) mod call;
pub(super) mod reply;

use std::collections::BTreeSet;
use std::sync::LazyLock;

use redis::Script;

/// Joins Lua files into one script. Each file but `$main` becomes a function, so that it has its own
/// scope. Redis runs the whole script anew for each call, so not even that function is made until it is imported.
macro_rules! lua_files {
    ($main:literal, { $($folder:literal: [$($name:literal),*],)* }) => {
        concat!(
            "local loaded = {}\n",
            "local function import(name)\nif loaded[name] then return loaded[name]\n",
            $($(
                "elseif name == '", $name, "' then loaded[name] = (function()\n",
                include_str!(concat!("../", $folder, "/", $name, ".lua")),
                "end)()\n",
            )*)*
            "end\nreturn loaded[name]\nend\n",
            include_str!($main),
        )
    };
}

pub(super) const MAIN_SOURCE: &str = lua_files!("call.lua", {
    "script": ["context", "operations", "data", "upkeep", "migration"],
    "locks": ["uncontended", "requests", "locks", "lines", "commit", "extend"],
    "state": ["state", "expiries"],
    "records": ["records", "scanning"],
    "checkpoints": ["checkpoints"],
    "receipts": ["receipts"],
    "durability": ["eviction", "loss", "witness"],
    "order": ["places", "sequencing", "statuses", "halts"],
});
/// The script that a session runs on each new connection, before it calls the main script.
const JOIN_SOURCE: &str = lua_files!("../session/join.lua", {
    "script": ["context", "migration"], "state": ["expiries"], "durability": ["loss"],
});
/// The script that makes a write before a WAIT, and says how many of Redis's replicas must confirm it.
const REPLICATION_SOURCE: &str = lua_files!("../durability/replication.lua", {
    "script": ["context"], "durability": ["loss"],
});

pub(super) static MAIN: LazyLock<Script> = LazyLock::new(|| Script::new(MAIN_SOURCE));
pub(super) static JOIN: LazyLock<Script> = LazyLock::new(|| Script::new(JOIN_SOURCE));
pub(super) static REPLICATION: LazyLock<Script> = LazyLock::new(|| Script::new(REPLICATION_SOURCE));

/// Every script but `permissions.lua`, which is the one that checks whether Redis's user may run the others.
const ALL_SOURCES: [&str; 8] = [
    MAIN_SOURCE,
    JOIN_SOURCE,
    REPLICATION_SOURCE,
    include_str!("../debounce/debounce.lua"),
    include_str!("../fan_in/fan_in.lua"),
    include_str!("../fleet/heartbeat.lua"),
    include_str!("../fleet/controls.lua"),
    include_str!("../schedules/schedule.lua"),
];

/// The Redis commands that are sent outside any script, and that no script uses.
const PLAIN_COMMANDS: [&str; 6] =
    ["EXEC", "EXPIRE", "LRANGE", "MULTI", "ZREVRANGEBYSCORE", "ZSCAN"];

/// The words whose permissions must be checked: `PLAIN_COMMANDS`, and every upper-case word that stands
/// alone in quotes in a script. The name of each command that a script uses is such a word.
pub(super) fn command_words() -> BTreeSet<&'static str> {
    let is_word =
        |text: &&str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_uppercase());
    ALL_SOURCES
        .iter()
        .flat_map(|source| source.split('"'))
        .filter(is_word)
        .chain(PLAIN_COMMANDS)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_commands_of_every_script_are_checked() {
        let mut paths = vec![std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("src/store")];
        let mut checked = 0;
        while let Some(path) = paths.pop() {
            let is_lua = path.extension().is_some_and(|extension| extension == "lua");
            if path.is_dir() && !path.ends_with("store/tests") {
                paths.extend(std::fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path()));
            } else if is_lua && !path.ends_with("permissions.lua") {
                let text = std::fs::read_to_string(&path).unwrap();
                assert!(ALL_SOURCES.iter().any(|source| source.contains(&text)), "{path:?}");
                checked += 1;
            }
        }
        assert!(checked > ALL_SOURCES.len());
        assert!(command_words().is_superset(&["HINCRBY", "SADD", "LPUSHX", "INFO"].into()));
    }
}
