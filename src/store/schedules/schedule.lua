-- Decides which replica publishes a schedule's job. Times are in Unix seconds.
--
-- A time has *fired* once its job is published. Redis's clock can jump ahead and back, so the latest time that has
-- fired says nothing of earlier ones. The times that have fired are kept as ranges instead, and each time fires
-- unless a range has it.
--
-- KEYS[1] and KEYS[2] are not used here. They make a Cluster refuse the call while the namespace's slot moves.
-- KEYS[3]  the sorted set of keys that are to expire, scored by their expiry (ms)
-- KEYS[4]  the schedule's hash:
--            after           nothing is owed up to this time, as the schedule did not exist
--            fired           the ranges, as "<first>-<last>" with spaces between, lowest first
--            last            the time that was published most recently
--            claimed, until  the time that a replica is publishing, and when its claim ends
-- ARGV     "claim" or "published"; the schedule's latest time; its time before that one
-- Returns  for "claim": "yours", "taken" or "done"

-- After this long, the replica that has claimed a time is taken for dead.
local CLAIM_SECONDS = 3
-- A schedule that no replica has looked at for this long starts anew.
local LIFE_SECONDS = 31 * 24 * 3600
-- Each jump of the clock and each downtime adds a range.
local MAX_RANGES = 32

local expiries, key, due, previous = KEYS[3], KEYS[4], tonumber(ARGV[2]), tonumber(ARGV[3])
local now = tonumber(redis.call("TIME")[1])
local fields = redis.call("HMGET", key, "after", "last", "claimed", "until", "fired")
local after, last, claimed, claimed_until = tonumber(fields[1]), tonumber(fields[2]), tonumber(fields[3]), tonumber(fields[4])

local ranges = {}
for from, to in string.gmatch(fields[5] or "", "(%d+)-(%d+)") do ranges[#ranges + 1] = { from = tonumber(from), to = tonumber(to) } end
-- Format 1 kept only the last time. If that time lies ahead, it has fired early, and the times before it have not.
if last and #ranges == 0 then ranges[1] = { from = last > now and last or 0, to = last } end

local function has_fired(time)
  for _, range in ipairs(ranges) do
    if range.from <= time and time <= range.to then return true end
  end
  return false
end

local function note_fired()
  for _, range in ipairs(ranges) do
    if range.to == previous then
      range.to = due
      return
    end
  end
  ranges[#ranges + 1] = { from = due, to = due }
  table.sort(ranges, function(one, other) return one.from < other.from end)
  if #ranges > MAX_RANGES then
    -- The times between two joined ranges count as fired. So the lowest two are joined if they end by `due`, and
    -- otherwise the highest two, which lie furthest ahead.
    local at = ranges[2].to <= due and 1 or #ranges - 1
    ranges[at].to = table.remove(ranges, at + 1).to
  end
end

-- Nothing is owed for the past by a schedule that is new or has expired. If the clock has gone back
-- to before `after`, the schedule goes on from the present.
local expires = tonumber(redis.call("ZSCORE", expiries, key))
after = (not after or expires and expires <= now * 1000) and now or math.min(after, now)
redis.call("HSET", key, "after", string.format("%d", after))

local answer = "done"
if ARGV[1] == "published" then
  if not has_fired(due) then note_fired() end
  redis.call("HSET", key, "last", ARGV[2])
elseif after < due and due <= now and not has_fired(due) then
  -- A claim that ends further ahead than any can was made before the clock went back, and does not count.
  local is_taken = claimed == due and now < claimed_until and claimed_until <= now + CLAIM_SECONDS
  answer = is_taken and "taken" or "yours"
  if not is_taken then redis.call("HSET", key, "claimed", ARGV[2], "until", now + CLAIM_SECONDS) end
end

for i, range in ipairs(ranges) do ranges[i] = string.format("%d-%d", range.from, range.to) end
if #ranges > 0 then redis.call("HSET", key, "fired", table.concat(ranges, " ")) end
redis.call("ZADD", expiries, string.format("%d", (now + LIFE_SECONDS) * 1000), key)
return answer
