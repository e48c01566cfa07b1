-- Walks over the namespace's keys, and brings them into the current format. The walk runs once for a namespace of
-- format 1, and again if state has TTLs when Redis's policy becomes `volatile-*`. The meta hash's `migration` is
-- its cursor, and nothing is granted until it ends.
--
-- Format 1 relied on TTLs. A `volatile-*` policy may evict any key that has one, so the walk moves each TTL to the
-- sorted set of `expiries`. State and history get theirs back if the policy is another.

local context, expiries = import("context"), import("expiries")

local KEYS_PER_STEP = 1000
-- Format 1 gave each record a TTL. One that has lost it is kept for ten years, the most that `remember` can be.
local TEN_YEARS_MS = 10 * 366 * 24 * 3600 * 1000

local migration = {}

local function remove_ttl(key)
  local time = redis.call("PEXPIRETIME", key)
  if time < 0 then return nil end
  redis.call("PERSIST", key)
  return time
end

local function list_expiry(key)
  local time = remove_ttl(key)
  if time then expiries.add(key, time) end
end

local function set_state_expiry(key)
  local time = remove_ttl(key)
  if time then expiries.set_for_state(key, time) end
end

-- The function that converts a key, by the first word of the key's name. `cancelled` needs no expiry of its own, as
-- each of its members is scored with the time at which it ends, and heartbeats remove those that have ended.
local convert = {
  children = list_expiry, parent = list_expiry, debounce = list_expiry, debounced = list_expiry,
  schedule = list_expiry, rate = list_expiry, cancelled = remove_ttl, history = set_state_expiry,
}

-- `has_state` notes that the namespace has held state, which makes a later loss of data stop the jobs that need it.
function convert.state(key)
  context.set("has_state", "1")
  set_state_expiry(key)
end

-- Format 1 kept each record in a key of its own, as "<token> <outputs>". Its name was a whole digest, of which
-- format 2 keeps only the first 90 bits. That is still enough to keep records apart.
function convert.done(key, name)
  local token, outputs = string.match(redis.call("GET", key) or "", "^(%d+) ?(.*)$")
  if token then
    local records = import("records")
    local short_name = string.sub(name, 1, records.NAME_LENGTH)
    records.write(short_name, tonumber(token), remove_ttl(key) or context.now + TEN_YEARS_MS, outputs)
  end
  redis.call("DEL", key)
end

function migration.begin() context.set("migration", "0") end

function migration.step()
  local pattern = string.gsub(context.prefix, "[%[%]*?\\]", "\\%0") .. "*"
  local page = redis.call("SCAN", context.meta.migration, "MATCH", pattern, "COUNT", KEYS_PER_STEP)
  for _, key in ipairs(page[2]) do
    local kind, name = string.match(key, "^(%a*):?(.*)$", #context.prefix + 1)
    -- A key of the wrong type, or one that the user may not write, was of no use before either.
    if convert[kind] then pcall(convert[kind], key, name) end
  end
  context.set("migration", page[1] ~= "0" and page[1])
  -- `ttl_until` is when the last TTL on state ends. Under a `volatile-*` policy the walk has left none.
  if page[1] == "0" and expiries.is_ttl_unsafe() then context.set("ttl_until", false) end
end

return migration
