-- Expires keys without a TTL, since Redis's `volatile-*` policies may evict a key that has one. The sorted set
-- `expiries` lists each such key by its full name, with its time.
--
-- These fields of the meta hash matter here:
--   policy            Redis's `maxmemory-policy`, as last seen
--   has_listed_state  set once any state or history has been listed in `expiries`
--   ttl_until         when the last of the TTLs that were given here runs out

local context = import("context")
local EXPIRIES, NOW = context.prefix .. "expiries", context.integer(context.now)

local MAX_SWEPT = 1000

local expiries = {}

function expiries.add(key, time) redis.call("ZADD", EXPIRIES, context.integer(time), key) end

function expiries.remove(key) redis.call("ZREM", EXPIRIES, key) end

-- Whether Redis's policy evicts just the keys that have a TTL.
function expiries.is_ttl_unsafe() return string.sub(context.meta.policy or "", 1, #"volatile") == "volatile" end

-- Makes a key's state or history expire at `time`, or with nil never. It must have no TTL before.
-- Users may read state directly, so it gets a TTL wherever that is safe.
function expiries.set_for_state(key, time)
  if time and expiries.is_ttl_unsafe() then
    context.set("has_listed_state", "1")
    return expiries.add(key, time)
  end
  if context.meta.has_listed_state then expiries.remove(key) end
  if time then
    redis.call("PEXPIREAT", key, context.integer(time))
    context.set("ttl_until", math.max(context.number("ttl_until"), time))
  end
end

-- Returns when a key expires, by this list or by a TTL, or nil if it never does.
function expiries.time_of(key)
  local time = tonumber(redis.call("ZSCORE", EXPIRIES, key)) or redis.call("PEXPIRETIME", key)
  return time >= 0 and time or nil
end

local function delete(keys)
  if #keys == 0 then return end
  redis.call("UNLINK", unpack(keys))
  redis.call("ZREM", EXPIRIES, unpack(keys))
end

-- Deletes those of the keys whose time has come, as the sweep may be late. It is called before state is read.
function expiries.delete_due(keys)
  for _, key in ipairs(keys) do
    local time = tonumber(redis.call("ZSCORE", EXPIRIES, key))
    if time and time <= context.now then delete({ key }) end
  end
end

function expiries.sweep() delete(redis.call("ZRANGEBYSCORE", EXPIRIES, "-inf", NOW, "LIMIT", 0, MAX_SWEPT)) end

return expiries
