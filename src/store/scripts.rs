//! The Lua scripts that share the files of `lua/table`, and the commands that all scripts use.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use redis::Script;

/// Makes each file a function, so that it has its own scope and costs nothing until it is imported.
macro_rules! lua_files {
    ($main:literal, [$($name:literal),*]) => {
        concat!(
            "local files, loaded = {}, {}\n",
            "local function import(name) loaded[name] = loaded[name] or files[name]() return loaded[name] end\n",
            $("files.", $name, " = function()\n", include_str!(concat!("lua/table/", $name, ".lua")), "end\n",)*
            include_str!($main),
        )
    };
}

pub(super) const TABLE_SOURCE: &str = lua_files!(
    "lua/table/call.lua",
    [
        "context",
        "state",
        "uncontended",
        "requests",
        "locks",
        "lines",
        "commit",
        "extend",
        "operations",
        "records",
        "receipts",
        "expiries",
        "upkeep",
        "eviction",
        "loss",
        "migration",
        "data",
        "witness",
        "places",
        "sequencing",
        "halts"
    ]
);
const JOIN_SOURCE: &str = lua_files!("lua/join.lua", ["context", "loss", "expiries", "migration"]);
const REPLICATION_SOURCE: &str = lua_files!("lua/replication.lua", ["context", "loss"]);

pub(super) static TABLE: LazyLock<Script> = LazyLock::new(|| Script::new(TABLE_SOURCE));
pub(super) static JOIN: LazyLock<Script> = LazyLock::new(|| Script::new(JOIN_SOURCE));
pub(super) static REPLICATION: LazyLock<Script> = LazyLock::new(|| Script::new(REPLICATION_SOURCE));

/// Every script but `permissions.lua`.
const ALL_SOURCES: [&str; 8] = [
    TABLE_SOURCE,
    JOIN_SOURCE,
    REPLICATION_SOURCE,
    include_str!("lua/debounce.lua"),
    include_str!("lua/fan_in.lua"),
    include_str!("lua/heartbeat.lua"),
    include_str!("lua/order.lua"),
    include_str!("lua/schedule.lua"),
];

/// What a replica or a command sends outside any script, and no script uses.
const PLAIN_COMMANDS: [&str; 6] =
    ["EXEC", "EXPIRE", "LRANGE", "MULTI", "ZREVRANGEBYSCORE", "ZSCAN"];

/// The upper-case words that stand alone in quotes in any script, among which is the name of each command
/// that a script uses, and the plain commands.
pub(super) fn command_words() -> BTreeSet<&'static str> {
    let is_word = |text: &&str| !text.is_empty() && text.bytes().all(|it| it.is_ascii_uppercase());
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
        let folder = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("src/store/lua");
        let files = [folder.clone(), folder.join("table")].map(|it| std::fs::read_dir(it).unwrap());
        let paths = files.into_iter().flatten().map(|entry| entry.unwrap().path());
        for path in paths.filter(|path| path.is_file() && !path.ends_with("permissions.lua")) {
            let text = std::fs::read_to_string(&path).unwrap();
            assert!(ALL_SOURCES.iter().any(|source| source.contains(&text)), "{path:?}");
        }
        assert!(command_words().is_superset(&["HINCRBY", "SADD", "LPUSHX", "INFO"].into()));
    }
}
