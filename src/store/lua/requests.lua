-- The clock, tokens, and where requests are kept.
--
-- A request is a map in its session's hash, under its `owner` ("<session>.<serial>"):
--   from the caller   lease (ms), label, writes and reads (names of locks), limit, state (keys to
--                     read), optimistic, record (the job is a duplicate if this record exists)
--   kept here         since and expires (ms); while it waits ticket, moves and line; once granted token

local PREFIX = string.sub(KEYS[1], 1, -#"meta" - 1)
local SESSION = ARGV[2]

-- Lua's own conversion keeps only 14 digits.
local function integer(number) return string.format("%d", number) end

local clock = redis.call("TIME")
local NOW_US = clock[1] * 1000000 + clock[2]
local NOW = math.floor(NOW_US / 1000)
local NOW_TEXT = integer(NOW)

local last_token
local full = false
local session_expires = 0

-- Tickets and fencing tokens. Following the clock keeps them rising when Redis loses its data.
local function next_token()
  last_token = math.max(last_token + 1, NOW_US)
  return last_token
end

-- For keys whose members carry their own expiry. It adds a second, so that most calls change nothing.
-- Returns the key's new expiry, if it has one.
local function keep_until(key, expires)
  if redis.call("PEXPIRETIME", key) >= expires then return nil end
  redis.call("PEXPIREAT", key, integer(expires + 1000))
  return expires + 1000
end

local function session_of(owner) return string.match(owner, "^[^.]*") end
local function session_key(session) return PREFIX .. "session:" .. session end
local function state_key(key) return PREFIX .. "state:" .. key end
local function record_key(record) return PREFIX .. "done:" .. record end

local function save(request)
  redis.call("HSET", session_key(session_of(request.owner)), request.owner, cmsgpack.pack(request))
end

local function forget(owner) redis.call("HDEL", session_key(session_of(owner)), owner) end

-- The owner's request, if it is live. Expiry is final: nothing brings an expired request back.
local function load(owner)
  local packed = redis.call("HGET", session_key(session_of(owner)), owner)
  if not packed then return nil end
  local request = cmsgpack.unpack(packed)
  if request.expires > NOW then return request end
  forget(owner)
end

-- Nothing loads a request that was abandoned, or whose release was lost, and a busy session's hash
-- never expires. So the session looks at a few of its requests now and then.
local function sweep()
  for _, owner in ipairs(redis.call("HRANDFIELD", session_key(SESSION), 32)) do load(owner) end
end

local function extend(request)
  request.expires = NOW + request.lease
  session_expires = math.max(session_expires, request.expires)
end

local function read_state(keys)
  if #keys == 0 then return {} end
  local names = {}
  for i, key in ipairs(keys) do names[i] = state_key(key) end
  local values = redis.call("MGET", unpack(names))
  for i = 1, #keys do values[i] = values[i] or "null" end
  return values
end
