-- The operator's verbs on an ordered queue, which show why keys stand still and free them. A *halt* is a dead
-- letter that keeps its place, and so holds up the jobs behind it.
--
-- Each verb gets the `queue`, whose `call` runs a command on one of that queue's Redis keys. `writers:<key>` and
-- `readers:<key>` are the sorted sets of a key's places. `turns` and `halted` have places by when they got their
-- turn or their job died. `queue:source_of(place)` is nil once the sequencer has forwarded the place's message. A
-- *label* is a job's name and id.

local context = import("context")

-- A job can have a thousand keys, and a listing names only so many of each.
local MAX_KEYS = 20

local verbs = {}

local function first_of(queue, key)
  local writer, reader = queue:first("writers:" .. key), queue:first("readers:" .. key)
  if writer and reader then return tonumber(writer) < tonumber(reader) and writer or reader end
  return writer or reader
end

-- Describes the first place of a key for the operator.
local function describe(queue, place, job, key)
  local halted, turn = queue:call("ZSCORE", "halted", place), queue:call("ZSCORE", "turns", place)
  local behind = queue:call("ZCOUNT", "writers:" .. key, "(" .. place, "+inf")
  if queue:call("ZSCORE", "writers:" .. key, place) then behind = behind + queue:call("ZCOUNT", "readers:" .. key, "(" .. place, "+inf") end
  -- `blocked` is set while the broker does not take the jobs that the sequencer forwards.
  local is_blocked = turn and queue:call("HEXISTS", "meta", "blocked") == 1 and queue:source_of(place)
  return {
    key = key,
    label = job.label,
    state = halted and "halted" or is_blocked and "blocked" or turn and "running" or "waiting",
    age_ms = math.max(context.now - (tonumber(halted or turn) or context.now), 0),
    behind = behind,
  }
end

-- Calls `visit` with the places of a set, "halted" or "turns", from the rank `from` and before the rank `to`.
-- Returns the rank at which the call's time was spent, or false if no place is left.
local function visit_ranks(queue, operation, visit)
  local places = queue:call("ZRANGE", operation.set, operation.from, operation.to - 1)
  for at, place in ipairs(places) do
    local job = queue:load(place)
    if job then visit(place, job) end
    if context.is_over_budget() then return operation.from + at end
  end
  return #places == operation.to - operation.from and operation.to
end

-- Returns the first places of the keys of halted jobs, or of running jobs that others wait for, and the next rank.
function verbs.list(queue, operation)
  local listed = {}
  local next_rank = visit_ranks(queue, operation, function(place, job)
    for _, keys in ipairs({ job.writes, job.reads }) do
      for at = 1, math.min(#keys, MAX_KEYS) do
        local first_place = describe(queue, place, job, keys[at])
        if operation.set == "halted" or first_place.behind > 0 then table.insert(listed, first_place) end
      end
    end
  end)
  return { first_places = listed, next = next_rank or nil }
end

-- Returns the first place of a key, and another key on which that place waits.
function verbs.explain(queue, operation)
  local place = first_of(queue, operation.key)
  if not place then return { first_places = {} } end
  local job = queue:load(place)
  -- `blockers` iterates over the lines that keep a place from its turn, and gives the first place, the line and its
  -- key.
  local _, _, next_key = queue:blockers(place, job)()
  return { first_places = { describe(queue, place, job, operation.key) }, next = next_key }
end

-- Looks for the job with a label among some places from `cursor`. Returns the first place of each key that keeps it
-- from its turn, and the next cursor.
function verbs.blockers(queue, operation)
  local first_places = {}
  local cursor = queue:scan(operation.cursor, function(place, packed)
    local job = #first_places == 0 and string.find(packed, operation.label, 1, true) and context.unpack_keys(packed)
    if not job or job.label ~= operation.label then return end
    for first, _, key in queue:blockers(place, job) do
      table.insert(first_places, describe(queue, first, queue:load(first), key))
      if #first_places == MAX_KEYS or context.is_over_budget() then break end
    end
  end)
  return { first_places = first_places, next = cursor ~= "0" and cursor or nil }
end

local function without(keys, key)
  local rest = {}
  for _, other in ipairs(keys) do
    if other ~= key then table.insert(rest, other) end
  end
  return rest
end

-- Frees the first place of a key. If that place waits for another key, it only leaves this key's line. Given a `label`,
-- the verb skips only a job with that label. Without one, a repeated call would skip the next job too. Returns what it
-- has skipped, in a list.
function verbs.skip(queue, operation)
  local key = operation.key
  local place = first_of(queue, key)
  if not place then return {} end
  local job = queue:load(place)
  if operation.label and operation.label ~= job.label then return {} end
  local skipped = describe(queue, place, job, key)
  if skipped.state == "waiting" then
    local left = { writes = { key }, reads = { key } }
    job.writes, job.reads = without(job.writes, key), without(job.reads, key)
    queue:save(place, job)
    queue:leave_lines({ place }, { left })
    queue:advance({ left }, context.now)
  else
    -- A message that is not yet forwarded stays in the broker, and Redis forgets it along with its place. A new value
    -- of `unread` makes the sequencer read all waiting and parked messages again, and so find it.
    if queue:source_of(place) then queue:call("HSET", "meta", "unread", context.integer(context.next_token())) end
    queue:give_up({ place }, { job })
  end
  -- This tells the sequencer to look again at which places wait behind a halt.
  queue:note_halts()
  return { skipped }
end

-- Frees a cancelled job's places among some ranks of a set. A place in `turns` stays if its message is not forwarded
-- yet, as the replica that gets the message will end the job as cancelled and free the place. Returns how many it has
-- freed, and the next rank. That rank still counts the freed places, so the caller subtracts them.
function verbs.give_up(queue, operation)
  local freed = 0
  local next_rank = visit_ranks(queue, operation, function(place, job)
    if job.label == operation.label and (operation.set == "halted" or not queue:source_of(place)) then
      queue:give_up({ place }, { job })
      freed = freed + 1
    end
  end)
  return { freed = freed, next = next_rank or nil }
end

return verbs
