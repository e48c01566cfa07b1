-- Who holds a lock, and who waits for it. A lock named N is up to three keys, none while it is idle:
--   N          the writer's owner; it expires with the lease
--   readers:N  sorted set of owner -> expiry
--   line:N     sorted set of mode .. owner -> ticket
-- A limit is a lock whose holders are readers, up to a number, and which has a pace in rate:N.

local WRITE, READ, LIMIT = "w", "r", "l"
-- A waiter that has changed lines this often stands in all of its lines; see lines.lua.
local MAX_MOVES = 3

local function writer_key(name) return PREFIX .. name end
local function readers_key(name) return PREFIX .. "readers:" .. name end
local function line_key(name) return PREFIX .. "line:" .. name end
local function rate_key(name) return PREFIX .. "rate:" .. name end

-- Locks whose line may be able to move; a name can stand here more than once.
local changed = {}
local function touch(name) changed[#changed + 1] = name end

-- All that a request asks for, as { name, mode }. The limit is last, so that a job that needs a
-- busy key waits in the key's line and not in the limit's.
local function claims_of(request)
  local claims = {}
  for _, name in ipairs(request.writes) do claims[#claims + 1] = { name = name, mode = WRITE } end
  for _, name in ipairs(request.reads) do claims[#claims + 1] = { name = name, mode = READ } end
  if request.limit then claims[#claims + 1] = { name = request.limit.name, mode = LIMIT } end
  return claims
end

local function share(request, name)
  redis.call("ZREMRANGEBYSCORE", readers_key(name), "-inf", NOW_TEXT)
  redis.call("ZADD", readers_key(name), integer(request.expires), request.owner)
  keep_until(readers_key(name), request.expires)
end

local function unshare(request, name)
  redis.call("ZREM", readers_key(name), request.owner)
  touch(name)
end

-- Takes the request's locks, or extends them.
local function hold(request)
  local expires = integer(request.expires)
  for _, name in ipairs(request.writes) do redis.call("SET", writer_key(name), request.owner, "PXAT", expires) end
  for _, name in ipairs(request.reads) do share(request, name) end
  if request.limit and request.limit.running then share(request, request.limit.name) end
end

local function writer_keys(request)
  local keys = {}
  for i, name in ipairs(request.writes) do keys[i] = writer_key(name) end
  return keys
end

-- A live, granted request holds its locks unless Redis evicted one or somebody deleted it.
local function is_holding(request)
  if #request.writes > 0 then
    for _, writer in ipairs(redis.call("MGET", unpack(writer_keys(request)))) do
      if writer ~= request.owner then return false end
    end
  end
  for _, name in ipairs(request.reads) do
    if not redis.call("ZSCORE", readers_key(name), request.owner) then return false end
  end
  return true
end

-- Frees the locks of a request that `is_holding`, and ends it.
local function let_go(request)
  if #request.writes > 0 then redis.call("DEL", unpack(writer_keys(request))) end
  for _, name in ipairs(request.writes) do touch(name) end
  for _, name in ipairs(request.reads) do unshare(request, name) end
  if request.limit and request.limit.running then unshare(request, request.limit.name) end
  forget(request.owner)
end

-- When the first of at least `count` live readers expires; nil if there are fewer.
local function readers_until(name, count)
  if redis.call("ZCOUNT", readers_key(name), "(" .. NOW_TEXT, "+inf") < count then return nil end
  return tonumber(redis.call("ZRANGEBYSCORE", readers_key(name), "(" .. NOW_TEXT, "+inf", "WITHSCORES", "LIMIT", 0, 1)[2])
end

-- When a holder that conflicts with this mode expires; nil if there is none.
local function held_until(name, mode)
  local writer = redis.call("PEXPIRETIME", writer_key(name))
  if writer >= 0 then return writer end
  if mode == WRITE then return readers_until(name, 1) end
end

-- rate:N is the time (µs) up to which starts have been paid for; a burst may run that far ahead.
local function paid_until(limit) return math.max(tonumber(redis.call("GET", rate_key(limit.name))) or 0, NOW_US) end

local function spend_rate(limit)
  local paid = paid_until(limit) + limit.interval
  redis.call("SET", rate_key(limit.name), integer(paid), "PXAT", integer(math.floor(paid / 1000) + 1))
end

local function limited_until(limit)
  local busy = limit.running and readers_until(limit.name, limit.running)
  if busy or not limit.interval then return busy end
  local opens = paid_until(limit) - (limit.burst - 1) * limit.interval
  if opens > NOW_US then return math.ceil(opens / 1000) end
end

local function stands_in(request, name)
  return request.line ~= nil and (request.moves >= MAX_MOVES or request.line == name)
end

-- The request that an entry of this line stands for, unless it has expired. A delayed `acquire` can
-- enter an expired request's owner again, so it is not enough that the owner is live.
local function waiter_at(name, entry)
  local request = load(string.sub(entry, 2))
  if request and stands_in(request, name) then return request end
end

-- When the first older, conflicting waiter expires; nil if there is none. Dead ones are removed.
local function queued_until(claim, ticket)
  local line, passed = line_key(claim.name), 0
  local before = ticket and "(" .. integer(ticket) or "+inf"
  local page = claim.mode == READ and 64 or 1
  repeat
    local entries = redis.call("ZRANGEBYSCORE", line, "-inf", before, "LIMIT", passed, page)
    for _, entry in ipairs(entries) do
      if claim.mode == READ and string.sub(entry, 1, 1) == READ then
        passed = passed + 1
      else
        local waiter = waiter_at(claim.name, entry)
        if waiter then return waiter.expires end
        redis.call("ZREM", line, entry)
        touch(claim.name)
      end
    end
  until #entries < page
end

-- When the claim may clear by itself; nil if it can be granted now.
local function blocked_until(request, claim)
  if claim.mode == LIMIT then return queued_until(claim, request.ticket) or limited_until(request.limit) end
  return held_until(claim.name, claim.mode) or queued_until(claim, request.ticket)
end
