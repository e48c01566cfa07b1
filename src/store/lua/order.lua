-- Changes the operator's standing orders; safe to repeat.
--
-- KEYS     meta, a key that never exists, paused, cancelled
-- ARGV     "pause", "resume", "cancel", "uncancel" or "answer"; the queue or the job's label; the orders' new
--          version; a cancel's life (ms); the most cancels that may stand
-- Returns  1 if the order is new, 0 if it already stood, -1 if there is no room for another cancel

local order, subject, life, most = ARGV[1], ARGV[2], tonumber(ARGV[4]), tonumber(ARGV[5])
local clock = redis.call("TIME")
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

-- A first write that cannot grow Redis lets the rest through when it is out of memory.
redis.call("ZREMRANGEBYSCORE", KEYS[4], "-inf", now)
redis.call("HSET", KEYS[1], "orders", ARGV[3])

if order == "answer" then return 1 end
if order == "pause" then return redis.call("SADD", KEYS[3], subject) end
if order == "resume" then return redis.call("SREM", KEYS[3], subject) end
if order == "uncancel" then return redis.call("ZREM", KEYS[4], subject) end

if redis.call("ZCARD", KEYS[4]) >= most and not redis.call("ZSCORE", KEYS[4], subject) then return -1 end
return redis.call("ZADD", KEYS[4], now + life, subject)
