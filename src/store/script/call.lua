-- The main script's entry point. One call has a list of operations, at most one for each owner, and runs them as
-- one step. Commits come first and new requests last, so a job can take what the one before it releases. Each other
-- file is a function that `import` runs once, and only if the call needs it.
--
-- KEYS[1]  the namespace's meta hash. All other keys share its hash tag, and so its Cluster slot.
-- ARGV     the layout's format; the caller's session; the most state that a job can have; in
--          MessagePack the lists named below; and the epoch and the token that the caller last saw.
--          A caller whose format or epoch is not Redis's, or whose token is ahead of Redis's, must join again.
--          An idle session sends a call with empty lists twice a second.
-- Returns  in MessagePack, the lists in the last statement.
--
-- uncontended.lua serves the usual commits and new requests in bulk, and returns the `others`, which are served one by
-- one.

-- However few operations a call has, it serves this many waiters.
local MIN_WAITERS_SERVED = 32
local UPKEEP_PERIOD_MS = 100

local context, uncontended = import("context"), import("uncontended")
local meta = context.meta
if meta.format ~= ARGV[1] or meta.epoch ~= ARGV[5] or context.last_token < tonumber(ARGV[6]) then
  return redis.error_reply("EPOCH the caller must join again")
end

-- uncontended.lua describes the lists from `commits` to `keys`. `changed` has the Redis keys of the lines that may be
-- able to move. The caller lists the last call's `unfinished` and the lines of the locks that it releases, and the
-- operations add more.
local commits, held_locks, labels, writes, operations, acquires, probes, wanted_locks, keys, changed,
  added_receipts, removed_receipts, released_receipts = cmsgpack.unpack(ARGV[4])
context.changed = changed

-- This write finds out whether Redis is out of memory. New requests are then turned away, while those that hold keys
-- can still finish. The write stores `position` as the namespace's last token. That leaves room for one token for each
-- new request, and is raised below if the call gives out a higher one.
local position = math.max(context.last_token + 1, context.now_us) + #acquires
context.position = position
local probe = redis.pcall("HSET", KEYS[1], "token", context.integer(position))
if type(probe) == "table" and probe.err then
  if not string.find(probe.err, "OOM", 1, true) then return probe end
  context.closed = "full"
  -- Once a script has made a write that cannot grow Redis, Redis refuses none of its later ones.
  context.allow_writes()
  context.set("token", position)
end

-- The check declares a loss of data if Redis may have evicted a key of ours. While Redis can evict them, every call
-- checks before it reads locks or state. Otherwise only upkeep does, which notices a change of policy.
local is_upkeep_due = meta.migration or math.abs(context.now - context.number("upkept_at")) >= UPKEEP_PERIOD_MS
if is_upkeep_due or meta.can_be_evicted then import("eviction").check() end
if is_upkeep_due then import("upkeep")() end
-- Nothing is granted while an older layout is converted, or while leases that Redis has forgotten may still run.
if meta.migration then
  context.closed = "migrating"
elseif meta.paused_until and context.now < tonumber(meta.paused_until) then
  context.closed = "paused"
end

-- These are the deliveries whose receipts were not added, as a redelivery has replaced them.
local taken_holders = {}
if meta.taken_until and #added_receipts > 0 or #released_receipts > 0 then
  taken_holders = import("receipts").update(added_receipts, removed_receipts, released_receipts)
else
  uncontended.update_receipts(added_receipts, removed_receipts)
end

local committed, ended, granted, tokens, values, others = {}, {}, {}, {}, {}, nil
if #commits > 0 then
  committed, ended, others = uncontended.commit(commits, held_locks, labels, writes)
  for _, commit in ipairs(others) do context.answer(commit[1].owner, import("commit"), unpack(commit)) end
end
context.save_meta()
for _, operation in ipairs(operations) do
  context.answer(operation.owner, import("operations")[operation.op], operation)
end
if #acquires > 0 then
  granted, tokens, values, others = uncontended.acquire(acquires, probes, wanted_locks, keys)
  for _, packed in ipairs(others) do
    local request = cmsgpack.unpack(packed)
    context.answer(request.owner, import("operations").acquire, request)
  end
end
-- `ended` has the owners of the bulk commits, whose requests are over.
if #ended > 0 then redis.call("HDEL", context.session_key, unpack(ended)) end

-- `unfinished` gets the lines that are left for the next call. Most calls find at one look that none of the changed
-- lines exists, but Lua's `unpack` fails near 8,000 values.
local unfinished, count = {}, #commits + #operations + #acquires
if #changed > 7000 or #changed > 0 and redis.pcall("EXISTS", unpack(changed)) ~= 0 then
  unfinished = import("lines").advance_all(MIN_WAITERS_SERVED + 2 * count)
end
if context.last_token > position then
  position = context.last_token
  context.set("token", position)
end
context.save_meta()

-- Sessions are listed, so that locks can be listed, and those of a dead session swept, without a scan.
if context.session_expires > 0 then
  redis.call("ZADD", context.prefix .. "sessions", "GT", context.integer(context.session_expires), context.session)
end

-- A waiter that misses its notice finds out when it next renews.
for session, notices in pairs(context.notices) do
  if session ~= context.session then redis.pcall("SPUBLISH", context.prefix .. "notices:" .. session, cmsgpack.pack(notices)) end
end
local notices = context.notices[context.session] or {}
return cmsgpack.pack({
  committed, granted, tokens, values, context.answers, notices, unfinished, taken_holders, context.closed or "open",
  context.summary(position),
})
