-- Counts a job's arrival for its debounce key, and says what becomes of the job. It is safe to repeat.
--
-- A burst is the jobs of one key up to the time at which the last of them is due. A job is only ever
-- superseded by one that is known to have come later, and a job that Redis does not know runs.
--
-- KEYS[1]  the burst, which expires when it is due: `first` (ms), and of its last job `arrived` (µs),
--          `session` and `serial`; `last` has that job's key, and those of jobs whose turn is unknown;
--          `sent` is the latest time at which one of those says that it was sent
-- KEYS[2]  the job: when it is due (ms), or "superseded"
-- KEYS[3]  its record, which exists if it is done
-- ARGV     "look" for a job that has been counted; or "new", or "again" for one that is redelivered, and
--          then quiet (ms), at_most (ms, or 0), how long ago it arrived (µs), session, serial,
--          and when it says that it was sent (or 0)
-- Returns  how long the job has yet to wait (ms), or -1 if it is superseded

-- So that a job which is late, behind a backlog, still learns its fate.
local KEEP_MS = 3600000

local burst, job, kind = KEYS[1], KEYS[2], ARGV[1]
local clock = redis.call("TIME")
local now_us = clock[1] * 1000000 + clock[2]
local now = math.floor(now_us / 1000)

local function integer(number) return string.format("%d", number) end

local known = redis.call("GET", job)
if known then return known == "superseded" and -1 or math.max(known - now, 0) end
if kind == "look" or redis.call("EXISTS", KEYS[3]) == 1 then return 0 end

local quiet, at_most, arrived, session, serial = tonumber(ARGV[2]), tonumber(ARGV[3]), now_us - ARGV[4], ARGV[5], ARGV[6]
local first, last, last_arrived, last_session, last_serial, last_sent =
  unpack(redis.call("HMGET", burst, "first", "last", "arrived", "session", "serial", "sent"))
local sent, latest_sent = tonumber(ARGV[7]), tonumber(last_sent) or 0

local came_earlier = session == last_session and tonumber(serial) < tonumber(last_serial)
  or last_session and session ~= last_session and arrived < tonumber(last_arrived)
-- Producers' clocks may be wrong, so they can only keep a job from being dropped.
local is_in_doubt = kind == "again" or came_earlier and sent > latest_sent or not came_earlier and sent > 0 and sent < latest_sent

local due = math.min(now + quiet, at_most > 0 and (first or now) + at_most or math.huge)
if first and is_in_doubt then
  -- It may be older or newer than the last, so both run unless another comes.
  due = redis.call("PEXPIRETIME", burst)
  redis.call("HSET", burst, "last", last .. " " .. job, "sent", integer(math.max(sent, latest_sent)))
elseif came_earlier then
  redis.call("SET", job, "superseded", "PX", KEEP_MS)
  return -1
else
  redis.call("HSET", burst, "first", first or integer(now), "last", job, "sent", ARGV[7])
  if kind == "new" then redis.call("HSET", burst, "arrived", integer(arrived), "session", session, "serial", serial) end
  for earlier in string.gmatch(last or "", "%S+") do redis.call("SET", earlier, "superseded", "XX", "KEEPTTL") end
  redis.call("PEXPIREAT", burst, integer(due))
end
redis.call("SET", job, integer(due), "PXAT", integer(due + KEEP_MS))
return math.max(due - now, 0)
