-- Keeps track of who holds each lock. A lock named N has up to three Redis keys, and none while it is idle:
--   N          the writer's owner, a space, and its expiry
--   readers:N  sorted set of owner -> expiry
--   line:N     sorted set of mode .. owner -> ticket; see lines.lua
-- A limit is a lock whose holders are readers, up to a number, and whose rate is kept in rate:N.
-- No key has a TTL, so a `volatile-*` policy evicts none. What has expired counts for nothing until upkeep.lua removes it.
--
-- A request's `limit` may have `running`, the most holders at once, and a rate: `interval` (µs between starts) and
-- `burst`. Expiries and `context.now` are in milliseconds.

local context = import("context")
local prefix, integer = context.prefix, context.integer
local NOW = integer(context.now)

local locks = { WRITE = "w", READ = "r", LIMIT = "l" }

local function writer_key(name) return prefix .. name end
local function readers_key(name) return prefix .. "readers:" .. name end
local function rate_key(name) return prefix .. "rate:" .. name end
function locks.line_key(name) return prefix .. "line:" .. name end

-- The lock on an id has no readers.
function locks.is_of_id(name) return string.find(name, "id:", 1, true) == 1 end

-- Notes that the lock's line may be able to move.
function locks.mark_line_changed(name) table.insert(context.changed, locks.line_key(name)) end

local function writer_keys(request)
  local keys = {}
  for i, name in ipairs(request.writes) do keys[i] = writer_key(name) end
  return keys
end

-- The locks in whose sets of readers a granted request stands.
local function shared_names(request)
  local names = { unpack(request.reads) }
  if request.limit and request.limit.running then table.insert(names, request.limit.name) end
  return names
end

-- Takes the request's locks, or extends them.
function locks.hold(request)
  local expires = integer(request.expires)
  for _, name in ipairs(shared_names(request)) do
    redis.call("ZREMRANGEBYSCORE", readers_key(name), "-inf", NOW)
    redis.call("ZADD", readers_key(name), expires, request.owner)
  end
  local holder, holders = request.owner .. " " .. expires, {}
  for i, name in ipairs(request.writes) do holders[2 * i - 1], holders[2 * i] = writer_key(name), holder end
  context.call_with_pairs("MSET", nil, holders)
end

local function own_writer_keys(request)
  local keys, own, own_holder = writer_keys(request), {}, nil
  for i, holder in ipairs(#keys > 0 and redis.call("MGET", unpack(keys)) or {}) do
    if holder and (holder == own_holder or string.match(holder, "^%S*") == request.owner) then
      own[#own + 1], own_holder = keys[i], holder
    end
  end
  return own
end

-- A live, granted request holds its locks unless an `allkeys-*` policy evicted one or somebody deleted it.
-- If it holds them all, this returns the keys of its write locks.
function locks.is_holding(request)
  for _, name in ipairs(request.reads) do
    if not redis.call("ZSCORE", readers_key(name), request.owner) then return false end
  end
  local own = own_writer_keys(request)
  return #own == #request.writes and own
end

-- Frees whichever of its locks the request still holds. `own` is what `is_holding` has just returned, if the caller has that.
function locks.release_all(request, own)
  own = own or own_writer_keys(request)
  if #own > 0 then redis.call("DEL", unpack(own)) end
  for _, name in ipairs(request.writes) do locks.mark_line_changed(name) end
  for _, name in ipairs(shared_names(request)) do
    redis.pcall("ZREM", readers_key(name), request.owner)
    locks.mark_line_changed(name)
  end
end

-- Whether nobody holds or waits for any of the request's keys, at one look. The waiters of the
-- locks in the set `passed` do not count.
function locks.are_uncontended(request, passed)
  local keys = {}
  for _, name in ipairs(request.writes) do
    if not locks.is_of_id(name) then keys[#keys + 1] = readers_key(name) end
  end
  for _, names in ipairs({ request.writes, request.reads }) do
    for _, name in ipairs(names) do
      keys[#keys + 1] = writer_key(name)
      if not passed[name] then keys[#keys + 1] = locks.line_key(name) end
    end
  end
  return #keys == 0 or redis.call("EXISTS", unpack(keys)) == 0
end

-- Returns when the first of at least `count` live readers expires, or nil if there are fewer.
function locks.readers_until(name, count)
  if redis.call("ZCOUNT", readers_key(name), "(" .. NOW, "+inf") < count then return nil end
  return tonumber(redis.call("ZRANGEBYSCORE", readers_key(name), "(" .. NOW, "+inf", "WITHSCORES", "LIMIT", 0, 1)[2])
end

-- Returns when a holder that conflicts with this mode expires, or nil if there is none.
function locks.held_until(name, mode)
  local writer_until = tonumber(string.match(redis.call("GET", writer_key(name)) or "", " (%d+)$"))
  if writer_until and writer_until > context.now then return writer_until end
  if mode == locks.WRITE then return locks.readers_until(name, 1) end
end

-- Each start moves the time in rate:N (µs) on by the rate's interval. A burst may move it that many intervals ahead
-- of the clock.
local function paid_until(limit) return math.max(tonumber(redis.call("GET", rate_key(limit.name))) or 0, context.now_us) end

-- Returns when the limit's rate allows a start, or nil if it does now.
function locks.rate_limited_until(limit)
  local opens = limit.interval and paid_until(limit) - (limit.burst - 1) * limit.interval
  if opens and opens > context.now_us then return math.ceil(opens / 1000) end
end

function locks.spend_rate(limit)
  if not (limit and limit.interval) then return end
  local paid = paid_until(limit) + limit.interval
  redis.call("SET", rate_key(limit.name), integer(paid))
  import("expiries").add(rate_key(limit.name), math.floor(paid / 1000) + 1)
end

return locks
