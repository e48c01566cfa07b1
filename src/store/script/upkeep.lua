-- Deletes what has expired. Ten times a second, one of the fleet's calls does this upkeep. No key that matters has
-- a TTL, since the `volatile-*` policies evict such keys. Each step does a bounded amount of work.

local context = import("context")
local NOW = context.integer(context.now)

local MAX_REQUESTS_OF_A_LIVE_SESSION, MAX_REQUESTS_OF_A_DEAD_SESSION, MAX_DEAD_SESSIONS = 32, 256, 4
-- Every session calls twice a second, so with no call for this long, Redis may have been out of reach.
local MAX_QUIET_MS = 1000

-- Ends the expired ones among some of a session's lock requests. Returns whether it has none left.
local function sweep_requests(session, most)
  local key = context.prefix .. "session:" .. session
  for _, owner in ipairs(redis.call("HRANDFIELD", key, most)) do
    if context.is_over_budget() then break end
    local request = context.unpack_keys(redis.call("HGET", key, owner))
    if request.expires <= context.now then
      context.add_cost(4 * (#request.writes + #request.reads))
      import("lines").drop(request)
    end
  end
  return redis.call("EXISTS", key) == 0
end

local function sweep_sessions()
  -- A session's score is the time from which it counts as dead.
  local sessions = context.prefix .. "sessions"
  for _, session in ipairs(redis.call("ZRANGEBYSCORE", sessions, "-inf", NOW, "LIMIT", 0, MAX_DEAD_SESSIONS)) do
    if sweep_requests(session, MAX_REQUESTS_OF_A_DEAD_SESSION) then redis.call("ZREM", sessions, session) end
  end
  -- A live session has expired requests too: those that it abandoned, or whose release was lost.
  local any_session = redis.call("ZRANDMEMBER", sessions)
  if any_session then sweep_requests(any_session, MAX_REQUESTS_OF_A_LIVE_SESSION) end
end

return function()
  -- Receipts count a session's silence only from `reachable_since`, so that an outage is not held against it.
  if context.now - context.number("upkept_at") > MAX_QUIET_MS then context.set("reachable_since", context.now) end
  context.set("upkept_at", context.now)
  -- Redis grants nothing until `paused_until`, as it may have forgotten locks whose leases still run.
  if context.meta.paused_until and context.number("paused_until") <= context.now then
    context.set("paused_until", false)
    -- A replica that has not come back since Redis restarted may have made changes that nobody else saw.
    -- The sequencers must then give out the places of their ordered queues anew.
    if context.get("unchecked_replicas") then import("loss").note_lost_places() end
  end
  if context.meta.migration then import("migration").step() end
  -- A key of the wrong type must not stop every job.
  for _, sweep in ipairs({ sweep_sessions, import("expiries").sweep, import("scanning").sweep, import("receipts").sweep }) do
    pcall(sweep)
  end
end
