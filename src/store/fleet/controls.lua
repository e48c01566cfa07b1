-- Changes the operator's controls, which are the paused queues and the cancelled jobs. It is safe to repeat.
--
-- KEYS     meta, a key that never exists, paused, cancelled
--          KEYS[2] is not used here. It makes a Cluster refuse the call while the namespace's slot moves.
-- ARGV     "pause", "resume", "cancel", "uncancel" or "answer"; the controls' new version; a cancel's life (ms);
--          the most cancels that may be in force; the queue, or the labels of the jobs
-- Returns  1 if the change is new, 0 if it was already in force, -1 if there is no room for another cancel
--
-- `cancelled` scores each label with the end of its cancel. A new cancel gets the highest score, as replicas read only
-- those above the last that they have.

local verb, life, most, subjects = ARGV[1], tonumber(ARGV[3]), tonumber(ARGV[4]), { unpack(ARGV, 5) }
local clock = redis.call("TIME")
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

-- A first write that cannot grow Redis lets the rest through when it is out of memory.
redis.call("ZREMRANGEBYSCORE", KEYS[4], "-inf", now)
-- The meta hash's field `orders` is the version of the controls.
redis.call("HSET", KEYS[1], "orders", ARGV[2])

-- "answer" changes only the version. A command that has stored a question for all replicas, such as where a job is,
-- sends it, as replicas look for questions whenever the version changes.
if verb == "answer" then return 1 end
if verb == "pause" then return redis.call("SADD", KEYS[3], subjects[1]) end
if verb == "resume" then return redis.call("SREM", KEYS[3], subjects[1]) end
if verb == "uncancel" then return redis.call("ZREM", KEYS[4], unpack(subjects)) end

local highest = tonumber(redis.call("ZRANGE", KEYS[4], -1, -1, "WITHSCORES")[2]) or 0
local score, added = math.max(now + life, highest + 1), 0
for _, label in ipairs(subjects) do
  if redis.call("ZCARD", KEYS[4]) >= most and not redis.call("ZSCORE", KEYS[4], label) then return -1 end
  added = added + redis.call("ZADD", KEYS[4], score, label)
end
return added
