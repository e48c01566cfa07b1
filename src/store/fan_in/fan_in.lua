-- Keeps one fan-in: a parent's children, and the `then` job that runs when all have ended. Each operation is safe
-- to repeat.
--
-- The *parent* is the job whose reply began the fan-in, and a child's *ending* is what is kept of how it ended.
-- KEYS[1] and KEYS[2] are not used here. They make a Cluster refuse the call while the namespace's slot moves.
--
-- KEYS[3]  the sorted set of keys that are to expire, each with its time; another script deletes them
-- KEYS[4]  the fan-in's hash:
--            count, ended   how many children it has, and how many have ended
--            <outcome>      how many have ended with that outcome
--            <index>        the ending of the child with that index, in JSON
--            bytes          the size of those endings
--            then           the job to run, until that is known to be published
--            parent, keep   the key that leads here from the parent, and the life of both once it is finished
--            finished       set once that job has ended; only the counts are left then
--            unacked        set while the broker may deliver the parent again
-- ARGV     the operation, the hash's life (ms), and what the operation takes

local expiries, key, operation, life = KEYS[3], KEYS[4], ARGV[1], ARGV[2]
local count, ended, finished, parent = unpack(redis.call("HMGET", key, "count", "ended", "finished", "parent"))

local function keep_for(time)
  local expires = string.format("%d", redis.call("TIME")[1] * 1000 + time)
  redis.call("ZADD", expiries, expires, key)
  -- A later run of the parent may have pointed the parent's key at another fan-in.
  if redis.call("GET", parent) == key then redis.call("ZADD", expiries, expires, parent) end
end

-- Returns the `then` job if it is due. The caller that gets it publishes it, and then calls `sent`.
local function job_if_due() return tonumber(ended) == tonumber(count) and redis.call("HGET", key, "then") end

local operations = {}

-- Returns the indexes of the children that are still to be published, and the job if it is due.
function operations.begin(children, job, parent_key, keep)
  if not count then
    count, ended, parent = children, 0, parent_key
    redis.call("HSET", key, "count", count, "ended", 0, "bytes", 0, "then", job, "parent", parent, "keep", keep, "unacked", 1)
    redis.call("SET", parent, key)
  end
  if not finished then keep_for(life) end
  local open, has_ended = {}, {}
  for _, field in ipairs(redis.call("HKEYS", key)) do has_ended[tonumber(field) or field] = true end
  for index = 0, finished and -1 or count - 1 do
    if not has_ended[index] then open[#open + 1] = index end
  end
  return { open, job_if_due() }
end

-- Counts a child as ended. Only its first ending counts. `short` is stored instead of `ending` once all endings
-- would pass `bound` bytes. Returns whether the fan-in is known, and the `then` job if it is due.
function operations.note(index, outcome, ending, short, bound)
  if not count or tonumber(index) >= tonumber(count) then return { 0, false } end
  if not finished and redis.call("HEXISTS", key, index) == 0 then
    if redis.call("HGET", key, "bytes") + #ending > tonumber(bound) then ending = short end
    redis.call("HSET", key, index, ending)
    redis.call("HINCRBY", key, "bytes", #ending)
    redis.call("HINCRBY", key, outcome, 1)
    ended = redis.call("HINCRBY", key, "ended", 1)
  end
  if not finished then keep_for(life) end
  return { 1, job_if_due() }
end

function operations.sent() redis.call("HDEL", key, "then") end

-- Returns whether the fan-in is finished, and the number of its children if all of them have ended.
function operations.check() return { finished and 1 or 0, count and tonumber(ended) == tonumber(count) and count } end

-- Deletes the endings once the `then` job has ended. The counts stay, and keep a duplicate of the parent from
-- starting the fan-in anew.
function operations.finish()
  if not count or finished then return end
  local names = { "keep", "parent", "count", "ended", "done", "dead", "cancelled", "superseded" }
  local values, unacked = redis.call("HMGET", key, unpack(names)), redis.call("HGET", key, "unacked")
  redis.call("UNLINK", key)
  for i, name in ipairs(names) do redis.call("HSET", key, name, values[i] or 0) end
  redis.call("HSET", key, "finished", 1)
  if unacked then redis.call("HSET", key, "unacked", 1) end
  keep_for(unacked and life or values[1])
end

-- Notes that the parent's ack is safe, so that only a producer can send the parent again.
function operations.acked()
  if redis.call("HDEL", key, "unacked") == 1 and finished then keep_for(redis.call("HGET", key, "keep")) end
end

return operations[operation](unpack(ARGV, 3))
