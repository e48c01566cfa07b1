-- The operator's verbs on an ordered queue: seeing why keys stand still, and freeing them.

local context = import("context")

-- A job can have a thousand keys, and a listing names only so many of each.
local MOST_KEYS = 20

local verbs = {}

local function first_of(queue, key)
  local writer, reader = queue:first("writers:" .. key), queue:first("readers:" .. key)
  if writer and reader then return tonumber(writer) < tonumber(reader) and writer or reader end
  return writer or reader
end

local function describe(queue, place, job, key)
  local halted, turn = queue:call("ZSCORE", "halted", place), queue:call("ZSCORE", "turns", place)
  local behind = queue:call("ZCOUNT", "writers:" .. key, "(" .. place, "+inf")
  if queue:call("ZSCORE", "writers:" .. key, place) then behind = behind + queue:call("ZCOUNT", "readers:" .. key, "(" .. place, "+inf") end
  return {
    key = key,
    label = job.label,
    state = halted and "halted" or turn and "running" or "waiting",
    age_ms = math.max(context.now - (tonumber(halted or turn) or context.now), 0),
    behind = behind,
  }
end

-- The keys of the `most` oldest halted jobs, and those of the oldest running ones that others wait for.
function verbs.list(queue, operation)
  local listed = {}
  for _, set in ipairs({ "halted", "turns" }) do
    for _, place in ipairs(queue:call("ZRANGE", set, 0, operation.most - 1)) do
      local job = queue:load(place)
      for _, keys in ipairs({ job.writes, job.reads }) do
        for at = 1, math.min(#keys, MOST_KEYS) do
          local head = describe(queue, place, job, keys[at])
          if set == "halted" or head.behind > 0 then table.insert(listed, head) end
        end
      end
    end
  end
  return listed
end

-- The first place of a key, and then the one that it waits for, and so on, up to one that has its turn.
function verbs.explain(queue, operation)
  local chain, key = {}, operation.key
  while key and #chain < operation.most do
    local place = first_of(queue, key)
    if not place then break end
    local job = queue:load(place)
    table.insert(chain, describe(queue, place, job, key))
    key = nil
    for _, line in ipairs(queue.lines_before(job)) do
      local first = queue:first(line)
      if first and tonumber(first) < tonumber(place) then key = string.match(line, "^%a+:(.*)$") end
    end
  end
  return chain
end

-- What keeps the job with a label from its turn, if it is among about `most` places from `cursor`.
-- Returns the next cursor, and the first place of each such key.
function verbs.blockers(queue, operation)
  local page, heads = queue:call("HSCAN", "places", operation.cursor, "COUNT", operation.most), {}
  for at = 1, #page[2], 2 do
    local place, job = tonumber(page[2][at]), cmsgpack.unpack(page[2][at + 1])
    for _, line in ipairs(job.label == operation.label and queue.lines_before(job) or {}) do
      local first = queue:first(line)
      if first and tonumber(first) < place and #heads < MOST_KEYS then
        table.insert(heads, describe(queue, first, queue:load(first), string.match(line, "^%a+:(.*)$")))
      end
    end
  end
  return { page[1], heads }
end

local function without(keys, key)
  local rest = {}
  for _, each in ipairs(keys) do
    if each ~= key then table.insert(rest, each) end
  end
  return rest
end

-- Frees the first place of a key. One that waits for another key only leaves this one. It can be
-- repeated only with the `label` of that place's job. Returns what it has skipped, in a list.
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
    queue:leave_lines(place, left)
    queue:advance(left, context.now)
  else
    if queue:source_of(place) then queue:call("HSET", "meta", "unread", context.integer(context.next_token())) end
    queue:free(place)
  end
  queue:note_halts()
  return { skipped }
end

-- Frees a job's places among the `most` from the rank `from` of a set: "halted" or "turns". A job that the
-- sequencer has yet to pass on is left to come and end. Returns how many it has freed, and how many it has looked at.
function verbs.give_up(queue, operation)
  local places, freed = queue:call("ZRANGE", operation.set, operation.from, operation.from + operation.most - 1), 0
  for _, place in ipairs(places) do
    local is_passed_on = operation.set == "halted" or not queue:source_of(place)
    if is_passed_on and queue:load(place).label == operation.label and queue:free(place) then freed = freed + 1 end
  end
  return { freed, #places }
end

return verbs
