-- Decides which of the jobs that share a debounce key run. Each operation is safe to repeat.
--
-- The queue's sequencer counts the jobs in the order of the queue, and each gets a number that is higher
-- than the last. A burst is the jobs of one key up to the time at which the last of them is due. A job is
-- superseded if a later one is counted in its burst, or if a later one has started. A job that Redis has
-- lost is entered again under its number, so the last job is never dropped.
--
-- A burst's last job is due `quiet` after it is counted, but no later than `at_most` after the burst began. A request's
-- serial rises within a term, and so shows a repeat.
--
-- KEYS[1] and KEYS[2] are not used here. They make a Cluster refuse the call while the namespace's slot moves.
-- KEYS[3]  the sorted set of keys that are to expire
-- KEYS[4]  the debounce key's hash:
--            latest, started     the highest number that has been counted, and that has started
--            first, due          while a burst is open: when it began, and when its last job is due (ms)
--            <number>            "waiting" or "superseded", until that job has ended
--            unended             how many of those fields there are
--            term, serial        the sequencer's last request; the field `answer` has the number that it got
--            recounted           the last term in which a redelivered message got a new number
-- KEYS[5]  where an operation names it: a string for one job
-- ARGV     the operation, and what it takes

-- While a job has not ended, its key outlasts the longest delay. A dead letter has not ended.
local UNENDED_LIFE_MS = 31 * 24 * 3600 * 1000
-- After all of its jobs have ended, the key still answers for a second copy that the broker has made of one.
local ENDED_LIFE_MS = 3600 * 1000

-- A lower number belongs to a job that no sequencer has counted: a replica of format 1 numbered it, or handed it back
-- in no known order, so that the first sequencer after the migration gave it a fixed low number.
-- Any such job may be the last, so it overtakes none, and only a counted one overtakes it. To overtake a job
-- is to start before it with a higher number. A counted number is a time in microseconds, and so lies above this.
local LOWEST_COUNTED = 2 ^ 47

local expiries, key, job_key = KEYS[3], KEYS[4], KEYS[5]
local clock = redis.call("TIME")
local now_us = clock[1] * 1000000 + clock[2]
local now = math.floor(now_us / 1000)

local function integer(number) return string.format("%d", number) end

local function read_numbers(hash, ...)
  local values = redis.call("HMGET", hash, ...)
  for i = 1, #values do values[i] = tonumber(values[i]) or false end
  return unpack(values)
end

local function expire_in(name, life) redis.call("ZADD", expiries, integer(now + life), name) end

-- Notes that the job with this number has not ended.
local function note_unended(hash, number, wait)
  if redis.call("HSETNX", hash, integer(number), "waiting") == 1 then redis.call("HINCRBY", hash, "unended", 1) end
  if number > (read_numbers(hash, "latest") or 0) then redis.call("HSET", hash, "latest", integer(number)) end
  redis.call("ZADD", expiries, "GT", integer(now + wait + UNENDED_LIFE_MS), hash)
end

-- The number under which this same job was counted before, while it is remembered.
local function earlier_number()
  local expires = job_key and tonumber(redis.call("ZSCORE", expiries, job_key))
  return expires and expires > now and tonumber(redis.call("GET", job_key))
end

local operations = {}

-- Counts a job into its burst. Takes the sequencer's term and serial; quiet, at_most (or 0) and remember, in ms;
-- and whether the message is redelivered and whether it has a message id, as 0 or 1. KEYS[5] is given for a job
-- that is remembered. Returns the job's number and how long it is to wait (ms), or nothing if a later sequencer has
-- begun.
function operations.count(term, serial, quiet, at_most, remember, is_redelivered, has_message_id)
  local last_term, last_serial, answer, recounted, latest, first, due =
    read_numbers(key, "term", "serial", "answer", "recounted", "latest", "first", "due")
  if last_term and term < last_term then return false end

  local number
  if term == last_term and serial <= last_serial then
    number = answer
  elseif is_redelivered == 1 then
    -- Redeliveries come in their order, so after one that has a new number the others need one too.
    number = recounted ~= term and earlier_number()
  elseif has_message_id == 1 then
    -- A producer has sent the same message again.
    number = earlier_number()
  end

  if not number then
    number = math.max((latest or 0) + 1, now_us)
    -- A redelivered message may be the very one whose copy is the burst's last job, and both must not run.
    local is_in_burst = due and (now < due or is_redelivered == 1)
    first = is_in_burst and math.min(first, now) or now
    due = math.min(now + quiet, at_most > 0 and first + at_most or math.huge)
    redis.call("HSET", key, "first", integer(first), "due", integer(due))
    if is_in_burst and redis.call("HEXISTS", key, integer(latest)) == 1 then
      redis.call("HSET", key, integer(latest), "superseded")
    end
    if is_redelivered == 1 then redis.call("HSET", key, "recounted", integer(term)) end
    note_unended(key, number, quiet)
    if job_key then
      redis.call("SET", job_key, integer(number))
      expire_in(job_key, quiet + remember)
    end
    latest = number
  end
  if term ~= last_term or serial > last_serial then
    redis.call("HSET", key, "term", integer(term), "serial", integer(serial), "answer", integer(number))
    redis.call("ZADD", expiries, "NX", integer(now + UNENDED_LIFE_MS), key)
  end
  return { number, number == latest and due and math.max(math.min(due - now, quiet), 0) or 0 }
end

-- Returns whether a job whose wait is over may go on. A job that has gone on before may have committed, so only
-- `start` turns such a job down, after the lock table has looked for its record.
--
-- KEYS[5] is given for every job whose number is below LOWEST_COUNTED. Format 1 noted there whether the job was
-- superseded. The number is the time at which the job was due (ms) if format 1 gave it, and else LOWEST_COUNTED - 1.
function operations.check(number)
  local state, latest, first = redis.call("HGET", key, integer(number)), read_numbers(key, "latest", "first")
  if state == "superseded" then return false end
  if job_key then
    local is_in_open_burst = not state and first and first <= number
    if is_in_open_burst or redis.call("GET", job_key) == "superseded" then return false end
  elseif not state and latest and number < latest then
    return false
  end
  note_unended(key, number, 0)
  -- An operator can end a wait early, and the burst ends with it.
  if number >= (latest or 0) then redis.call("HDEL", key, "first", "due") end
  return true
end

-- Notes that jobs start, and returns for each whether it may run. The jobs must hold the locks of their debounce
-- keys. KEYS[4] and the keys after it are their hashes.
function operations.start(...)
  local may_run = {}
  for i, number in ipairs({ ... }) do
    local hash = KEYS[3 + i]
    may_run[i] = number >= (read_numbers(hash, "started") or 0) and 1 or 0
    if may_run[i] == 1 then
      if number >= LOWEST_COUNTED then redis.call("HSET", hash, "started", integer(number)) end
      note_unended(hash, number, 0)
    end
  end
  return may_run
end

-- Notes that a job will not come again from the broker. A producer may send it again for `remember` (ms).
function operations.finish(number, remember)
  if redis.call("HDEL", key, integer(number)) == 1 and redis.call("HINCRBY", key, "unended", -1) == 0 then
    expire_in(key, math.max(remember, ENDED_LIFE_MS))
  end
end

local arguments = {}
for i = 2, #ARGV do arguments[i - 1] = tonumber(ARGV[i]) end
return operations[ARGV[1]](unpack(arguments))
