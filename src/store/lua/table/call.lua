-- One call to the lock table: a batch of operations, at most one for each owner, run as one step.
-- Commits come first and new requests last, so a job can take what the one before it releases.
-- Each other file is a function that `import` runs once, and only if the call needs it.
--
-- KEYS[1]  the namespace's meta hash. All other keys share its hash tag, and so its Cluster slot.
-- ARGV     the layout's format, the caller's session, the most state that a job can have, and in
--          MessagePack the lists named below. A session sends a call with none as its pulse.
-- Returns  in MessagePack, the lists in the last statement.

-- However few operations a call has, it serves this many waiters.
local LEAST_EFFORT = 32

local context, uncontended = import("context"), import("uncontended")
local commits, held_locks, labels, writes, operations, asks, probes, asked_locks, keys, changed = cmsgpack.unpack(ARGV[4])
context.changed = changed

local format, last_token = unpack(redis.call("HMGET", KEYS[1], "format", "token"))
if format and format ~= ARGV[1] then return redis.error_reply("FORMAT " .. format) end
context.last_token = tonumber(last_token) or 0

-- Out of memory, Redis refuses a script's first write if that can grow it, and none after one that
-- cannot. So new requests are turned away, while those that hold keys can still finish.
-- The same write covers the tokens that the call is likely to give out.
local stored_token = math.max(context.last_token, context.now_us) + #asks
local probe = redis.pcall("HSET", KEYS[1], "format", ARGV[1], "token", context.integer(stored_token))
if type(probe) == "table" and probe.err then
  if not string.find(probe.err, "OOM", 1, true) then return probe end
  context.full, stored_token = true, 0
  redis.call("HDEL", KEYS[1], "")
end

local committed, ended, granted, tokens, values, others = {}, {}, {}, {}, {}, nil
if #commits > 0 then
  committed, ended, others = uncontended.commit(commits, held_locks, labels, writes)
  for _, commit in ipairs(others) do context.answer(commit[1].owner, import("commit"), unpack(commit)) end
end
for _, operation in ipairs(operations) do
  context.answer(operation.owner, import("operations")[operation.op], operation)
end
if #asks > 0 then
  granted, tokens, values, others = uncontended.acquire(asks, probes, asked_locks, keys)
  for _, packed in ipairs(others) do
    local request = cmsgpack.unpack(packed)
    context.answer(request.owner, import("operations").acquire, request)
  end
end
-- Only now, as a hash that is emptied loses its expiry.
if #ended > 0 then redis.call("HDEL", context.session_key, unpack(ended)) end

local unfinished, count = {}, #commits + #operations + #asks
if #changed > 7000 or #changed > 0 and redis.pcall("EXISTS", unpack(changed)) ~= 0 then
  unfinished = import("lines").advance_all(LEAST_EFFORT + 2 * count)
end
if context.last_token > stored_token then redis.call("HSET", KEYS[1], "token", context.integer(context.last_token)) end

local kept_until = context.session_expires > 0 and context.keep_until(context.session_key, context.session_expires)
if kept_until then
  -- Sessions are listed, so that locks can be listed without a scan.
  local sessions = context.prefix .. "sessions"
  redis.pcall("ZADD", sessions, "GT", context.integer(kept_until), context.session)
  redis.pcall("ZREMRANGEBYSCORE", sessions, "-inf", context.integer(context.now))
  context.keep_until(sessions, kept_until)
end
if count == 0 or kept_until then import("requests").sweep() end

-- A waiter that does not hear its notice finds out when it next renews.
for session, notices in pairs(context.notices) do
  if session ~= context.session then redis.pcall("SPUBLISH", context.prefix .. "notices:" .. session, cmsgpack.pack(notices)) end
end
local notices = context.notices[context.session] or {}
return cmsgpack.pack({ committed, granted, tokens, values, context.answers, notices, unfinished, context.full })
