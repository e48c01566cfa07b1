-- Checks whether Redis may have evicted our keys. An `allkeys-*` value of `maxmemory-policy` can evict any of them,
-- and a `volatile-*` one only state that was given a TTL under another policy. Redis does not say which keys it has
-- evicted, so while it can evict ours, any eviction counts as a loss.
--
-- These fields of the meta hash matter here:
--   ttl_until       when the last TTL that was given to state runs out
--   migration       set during the walk of migration.lua, which upgrades format 1 and is also used here: it
--                   replaces those TTLs with entries in the sorted set `expiries`, so `volatile-*` evicts no state
--   commit          the token of the latest commit, which is reported as lost if keys have been evicted
--   evicted         Redis's count of evicted keys at the last check
--   can_be_evicted  whether Redis could evict our keys at the last check

local context, expiries = import("context"), import("expiries")

-- Above this share of its limit, a Redis that can evict our keys counts as full.
local NEAR_LIMIT = 0.9

local eviction = {}

function eviction.check()
  local info = redis.call("INFO", "memory", "stats")
  local function number(field) return tonumber(context.info_field(info, field)) or 0 end
  local policy = context.info_field(info, "maxmemory_policy") or "noeviction"
  context.set("policy", policy)

  local has_state_with_ttl = context.number("ttl_until") > context.now
  local is_state_exposed = has_state_with_ttl and expiries.is_ttl_unsafe()
  if is_state_exposed and not context.meta.migration then import("migration").begin() end
  local is_exposed = is_state_exposed or string.sub(policy, 1, #"allkeys") == "allkeys"

  -- The count starts again from 0 when Redis restarts, or its statistics are reset.
  local evicted, known = number("evicted_keys"), context.get("evicted")
  if known and evicted > 0 and evicted ~= tonumber(known) and (is_exposed or context.meta.can_be_evicted) then
    import("loss").declare("it has evicted keys under the policy " .. policy, context.number("commit"))
  end
  context.set("evicted", evicted)

  local limit = number("maxmemory")
  context.set("can_be_evicted", is_exposed and limit > 0 and "1")
  if context.meta.can_be_evicted and number("used_memory") - number("mem_not_counted_for_evict") > NEAR_LIMIT * limit then
    -- This call then grants no new request.
    context.closed = "full"
  end
end

return eviction
