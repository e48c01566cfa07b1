-- The places of an ordered queue's jobs. A place is a number that rises in the order of the queue, and
-- has its turn once no earlier place conflicts with it. It keeps its turn until it is freed. Each change
-- to a place counts as a commit, so a Redis that has all commits after a restart has all places too.
--
-- The keys of one queue, after `order:<length of its name>:<name>:`
--   meta             the sequencer's lease and term, and the epoch; see sequencing.lua
--   places           by place, in MessagePack: its job's label, and the keys that it writes and reads
--   writers:<key>    the places that write a key, and
--   readers:<key>    those that read it
--   turns, halted    the places that have their turn, with when they got it or their job died
--   in:<source>      the places whose messages the sequencer has yet to send on, by the queue that has them
--   due:<source>     those of them that have their turn
--   unfinished       by key, the last of its readers that was looked at, while more are to be

local context = import("context")

-- Redis serves nobody else meanwhile, so a long run of readers gets its turn in parts.
local MOST_READERS = 256

local Queue = { SOURCES = { "queue", "waiting", "parked" } }
Queue.__index = Queue

local opened = {}

function Queue.open(name)
  opened[name] = opened[name] or setmetatable({ prefix = context.prefix .. "order:" .. #name .. ":" .. name .. ":" }, Queue)
  return opened[name]
end

function Queue:call(command, key, ...) return redis.call(command, self.prefix .. key, ...) end

function Queue:load(place)
  local packed = self:call("HGET", "places", place)
  return packed and cmsgpack.unpack(packed)
end

function Queue:save(place, job)
  context.note_commit()
  self:call("HSET", "places", place, cmsgpack.pack({ label = job.label, writes = job.writes, reads = job.reads }))
end

function Queue:first(line) return self:call("ZRANGE", line, 0, 0)[1] end

-- The lines whose earlier places a job must wait for.
function Queue.lines_before(job)
  local lines = {}
  for _, key in ipairs(job.writes) do
    lines[#lines + 1] = "writers:" .. key
    lines[#lines + 1] = "readers:" .. key
  end
  for _, key in ipairs(job.reads) do lines[#lines + 1] = "writers:" .. key end
  return lines
end

-- The first place of each line that keeps `place` from its turn.
function Queue:blockers(place, job)
  local found, number = {}, tonumber(place)
  for _, line in ipairs(Queue.lines_before(job)) do
    local first = self:first(line)
    if first and tonumber(first) < number then found[#found + 1] = first end
  end
  return found
end

-- Nothing for a place whose message has been sent on.
function Queue:source_of(place)
  for _, source in ipairs(Queue.SOURCES) do
    if self:call("HEXISTS", "in:" .. source, place) == 1 then return source end
  end
end

function Queue:give_turn(place, source)
  self:call("SADD", "due:" .. source, place)
  return self:call("ZADD", "turns", "NX", context.integer(context.now), place) == 1
end

-- Gives a place its turn if nothing is in its way. The sequencer is told, with how long the job
-- before it held its keys. If it does not hear, it finds the place among those that are due.
function Queue:consider(place, took_ms)
  local source = self:source_of(place)
  local job = source and self:load(place)
  if not job or #self:blockers(place, job) > 0 or not self:give_turn(place, source) then return end
  self.listener = self.listener or self:call("HGET", "meta", "listener")
  if not self.listener then return end
  local session = string.match(self.listener, "^[^.]*")
  context.notices[session] = context.notices[session] or {}
  table.insert(context.notices[session], { owner = self.listener, token = tonumber(place), retry_ms = took_ms })
end

-- Considers the readers of a key that come after the place `after` and before its first writer.
function Queue:advance_readers(key, after, writer, took_ms)
  local last = writer and "(" .. writer or "+inf"
  local readers = self:call("ZRANGEBYSCORE", "readers:" .. key, "(" .. after, last, "LIMIT", 0, MOST_READERS)
  for _, reader in ipairs(readers) do self:consider(reader, took_ms) end
  if #readers == MOST_READERS then self:call("HSET", "unfinished", key, readers[#readers]) end
end

-- Considers the places that may have waited for one that has left these keys.
function Queue:advance(keys, took_ms)
  for _, key in ipairs(keys.writes) do
    local writer = self:first("writers:" .. key)
    self:advance_readers(key, "0", writer, took_ms)
    if writer then self:consider(writer, took_ms) end
  end
  for _, key in ipairs(keys.reads) do
    local writer = self:first("writers:" .. key)
    if writer then self:consider(writer, took_ms) end
  end
end

function Queue:leave_lines(place, keys)
  for _, key in ipairs(keys.writes) do self:call("ZREM", "writers:" .. key, place) end
  for _, key in ipairs(keys.reads) do self:call("ZREM", "readers:" .. key, place) end
end

-- Returns false if the place was not in `source`.
function Queue:leave_source(place, source)
  if self:call("HDEL", "in:" .. source, place) == 0 then return false end
  context.note_commit()
  return true, self:call("SREM", "due:" .. source, place) == 1
end

-- A place's message has been sent on, or needs no sending any more.
function Queue:leave_sources(place)
  for _, source in ipairs(Queue.SOURCES) do
    if self:leave_source(place, source) then return end
  end
end

-- Tells the sequencer to look again at which places wait behind a halt.
function Queue:note_halts() self:call("HSET", "meta", "halts", context.integer(context.next_token())) end

function Queue:remove(place, job)
  context.note_commit()
  self:call("HDEL", "places", place)
  self:leave_lines(place, job)
  self:leave_sources(place)
  if self:call("ZREM", "turns", place) == 0 and self:call("ZREM", "halted", place) == 1 then self:note_halts() end
end

-- Ends a place, and gives the next their turn. Safe to repeat. Returns whether there was such a place.
function Queue:free(place, took_ms)
  local job = self:load(place)
  if not job then return false end
  self:remove(place, job)
  self:advance(job, took_ms or context.now)
  return true
end

-- For a commit: `places` is a list of { queue, place }. Its token is the time of its grant.
function Queue.free_all(places, token)
  local took_ms = math.max(math.floor((context.now_us - token) / 1000), 0)
  for _, each in ipairs(places) do Queue.open(each[1]):free(context.integer(each[2]), took_ms) end
end

return Queue
