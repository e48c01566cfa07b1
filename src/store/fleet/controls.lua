-- Changes the operator's controls, which are the paused queues and the cancelled jobs. It is safe to repeat.
--
-- KEYS     meta, a key that never exists, paused, cancelled
--          KEYS[2] is not used here. It makes a Cluster refuse the call while the namespace's slot moves.
-- ARGV     "pause", "resume", "cancel", "uncancel" or "answer"; the queue or the job's label; the controls' new
--          version; a cancel's life (ms); the most cancels that may be in force
-- Returns  1 if the change is new, 0 if it was already in force, -1 if there is no room for another cancel
--
-- `cancelled` scores each label with the end of its cancel.

local verb, subject, life, most = ARGV[1], ARGV[2], tonumber(ARGV[4]), tonumber(ARGV[5])
local clock = redis.call("TIME")
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

-- A first write that cannot grow Redis lets the rest through when it is out of memory.
redis.call("ZREMRANGEBYSCORE", KEYS[4], "-inf", now)
-- The meta hash's field `orders` is the version of the controls.
redis.call("HSET", KEYS[1], "orders", ARGV[3])

-- "answer" changes only the version. A command that has stored a question for all replicas, such as where a job is,
-- sends it, as replicas look for questions whenever the version changes.
if verb == "answer" then return 1 end
if verb == "pause" then return redis.call("SADD", KEYS[3], subject) end
if verb == "resume" then return redis.call("SREM", KEYS[3], subject) end
if verb == "uncancel" then return redis.call("ZREM", KEYS[4], subject) end

if redis.call("ZCARD", KEYS[4]) >= most and not redis.call("ZSCORE", KEYS[4], subject) then return -1 end
return redis.call("ZADD", KEYS[4], now + life, subject)
