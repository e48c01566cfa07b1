-- Publishes a replica's report, and reads the operator's controls if they have changed.
--
-- KEYS     meta, a key that never exists, replicas, this replica's report, paused, cancelled
--          KEYS[2] is not used here. It makes a Cluster refuse the call while the namespace's slot moves.
-- ARGV     session, report, its life (ms), the version of the controls that the replica has;
--          its member of `heard`, and for how long (ms) a silent one stays there;
--          the score of the last cancel that the replica has read, and how many cancels a page has
-- Returns  nil, or { version, paused queues, a page of cancels with their scores, whether it is the last,
--          the number of all cancels, their lowest score }
--
-- `replicas` and `cancelled` are sorted by when each member expires, and `heard` by the time of each replica's last
-- report.

local clock = redis.call("TIME")
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

-- Out of memory, Redis refuses no write of a script whose first write cannot use more memory. So a removal is first.
redis.call("ZREMRANGEBYSCORE", KEYS[3], "-inf", now)
redis.call("ZADD", KEYS[3], now + ARGV[3], ARGV[1])
redis.call("SET", KEYS[4], ARGV[2], "PX", ARGV[3])

-- A replica that stops without signing off stays in `heard` for a while, so that it can be listed as lost. Redis's
-- user may lack the permission for that key, so errors are ignored.
local heard = string.sub(KEYS[1], 1, -#"meta" - 1) .. "heard"
redis.pcall("ZREMRANGEBYSCORE", heard, "-inf", now - ARGV[6])
redis.pcall("ZADD", heard, now, ARGV[5])
redis.pcall("PEXPIRE", heard, ARGV[6])

-- The meta hash's field `orders` is the version of the controls. It changes with each pause, resume and cancel, and
-- here when a cancel expires. It also changes when a queue gets its first sequencer, so that all replicas learn of it.
local lapsed = redis.call("ZREMRANGEBYSCORE", KEYS[6], "-inf", now) > 0
if lapsed then redis.call("HSET", KEYS[1], "orders", now) end
local version = redis.call("HGET", KEYS[1], "orders") or "none"
if version == ARGV[4] then return nil end

-- A page ends at a score and not at a count, as the next page would skip cancels that share its last score.
local after = "(" .. ARGV[7]
local page_end = redis.call("ZRANGEBYSCORE", KEYS[6], after, "+inf", "WITHSCORES", "LIMIT", ARGV[8] - 1, 1)[2]
local page = redis.call("ZRANGEBYSCORE", KEYS[6], after, page_end or "+inf", "WITHSCORES")
local lowest_score = redis.call("ZRANGE", KEYS[6], 0, 0, "WITHSCORES")[2] or "inf"
return { version, redis.call("SMEMBERS", KEYS[5]), page, page_end and 0 or 1, redis.call("ZCARD", KEYS[6]), lowest_score }
