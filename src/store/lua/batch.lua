-- Runs a batch of operations on the lock table, in order and as one step. The other files define
-- them, and stand before this one in the script.
--
-- KEYS[1]  the namespace's meta hash. All other keys share its hash tag, and so its Cluster slot.
-- ARGV     the layout's format, the caller's session, then one MessagePack map per operation.
--          A session sends a batch of none as its pulse.
-- Returns  a MessagePack map: `answers`, one per operation; `notices` for the caller's waiting
--          requests; and `full`, true while Redis is out of memory.

local OPERATIONS = { acquire = acquire, renew = renew, commit = commit, release = release }

local format, stored_token = unpack(redis.call("HMGET", KEYS[1], "format", "token"))
if format and format ~= ARGV[1] then return redis.error_reply("FORMAT " .. format) end
last_token = tonumber(stored_token) or 0

-- Out of memory, Redis refuses a script's first write if that can grow it, and none after one that
-- cannot. So new requests are turned away, while those that hold keys can still finish.
local probe = redis.pcall("HSET", KEYS[1], "format", ARGV[1])
if type(probe) == "table" and probe.err then
  if not string.find(probe.err, "OOM", 1, true) then return probe end
  full = true
  redis.call("HDEL", KEYS[1], "")
end

local answers = {}
for i = 3, #ARGV do
  local operation = cmsgpack.unpack(ARGV[i])
  answers[i - 2] = OPERATIONS[operation.op](operation)
end
if #answers == 0 then sweep() end
advance_lines()

redis.call("HSET", KEYS[1], "token", integer(last_token))
local kept_until = session_expires > 0 and keep_until(session_key(SESSION), session_expires)
if kept_until then
  -- Sessions are listed, so that locks can be listed without a scan.
  local sessions = PREFIX .. "sessions"
  redis.call("ZADD", sessions, "GT", integer(kept_until), SESSION)
  redis.call("ZREMRANGEBYSCORE", sessions, "-inf", NOW_TEXT)
  keep_until(sessions, kept_until)
end

for session, list in pairs(notices) do
  if session ~= SESSION then redis.call("SPUBLISH", PREFIX .. "notices:" .. session, cmsgpack.pack(list)) end
end
return cmsgpack.pack({ answers = answers, notices = notices[SESSION] or {}, full = full })
