-- What the user may not do, of all that leasehold needs.
--
-- KEYS[1]  the namespace's meta hash
-- Returns  the commands that it may not run on the namespace's keys, and the kinds of key and of
--          channel that it may not use

local prefix = string.sub(KEYS[1], 1, -#"meta" - 1)
local key = KEYS[1]

local COMMANDS = {
  { "TIME" }, { "GET", key }, { "MGET", key }, { "GETEX", key }, { "GETRANGE", key, 0, 0 }, { "STRLEN", key },
  { "SET", key, "" }, { "DEL", key }, { "EXISTS", key }, { "PEXPIRE", key, 0 }, { "PEXPIREAT", key, 0 },
  { "PEXPIRETIME", key }, { "HGET", key, "" }, { "HMGET", key, "" }, { "HSET", key, "", "" }, { "HDEL", key, "" },
  { "HRANDFIELD", key }, { "SMEMBERS", key }, { "ZADD", key, 0, "" }, { "ZREM", key, "" }, { "ZCOUNT", key, 0, 0 },
  { "ZSCORE", key, "" }, { "ZMSCORE", key, "" }, { "ZRANGE", key, 0, 0 }, { "ZRANGEBYSCORE", key, 0, 0 },
  { "ZREMRANGEBYSCORE", key, 0, 0 },
}

local commands, keys, channels = {}, {}, {}
for _, command in ipairs(COMMANDS) do
  if not redis.acl_check_cmd(unpack(command)) then table.insert(commands, command[1]) end
end
if #commands == 0 then
  -- A user may be held to some keys of state; a job that needs others fails alone.
  for _, kind in ipairs({ "session:", "done:", "receipt:", "id:", "cancelled" }) do
    local name = prefix .. kind
    if not (redis.acl_check_cmd("SET", name, "") and redis.acl_check_cmd("GET", name)) then table.insert(keys, name) end
  end
end
for _, kind in ipairs({ "notices:", "changed:" }) do
  if not redis.acl_check_cmd("SPUBLISH", prefix .. kind, "") then table.insert(channels, prefix .. kind) end
end
return { commands, keys, channels }
