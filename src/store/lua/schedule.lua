-- Decides which replica publishes a schedule's job. Times are in Unix seconds.
--
-- KEYS[1]  the schedule's hash: `after`, up to when nothing is owed; `last`, the last time that has been
--          published; and `claimed` and `until`, the time that a replica is publishing and for how long
-- ARGV     "claim" or "published"; the schedule's latest time; the present; the hash's life
-- Returns  for "claim": "yours", "taken" or "done"

-- After this long, the replica that has claimed a time is taken for dead.
local CLAIM_SECONDS = 3

local key, due, now = KEYS[1], tonumber(ARGV[2]), tonumber(ARGV[3])
local after, claimed, claimed_until = unpack(redis.call("HMGET", key, "after", "claimed", "until"))

local answer = "done"
if ARGV[1] == "published" then
  if due > (tonumber(after) or 0) then redis.call("HSET", key, "after", ARGV[2], "last", ARGV[2]) end
elseif not after then
  -- A new schedule owes nothing for the past.
  redis.call("HSET", key, "after", ARGV[3])
elseif due > tonumber(after) then
  answer = claimed and tonumber(claimed) >= due and tonumber(claimed_until) > now and "taken" or "yours"
  if answer == "yours" then redis.call("HSET", key, "claimed", ARGV[2], "until", now + CLAIM_SECONDS) end
end
redis.call("EXPIRE", key, ARGV[4])
return answer
