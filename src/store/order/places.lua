-- The places of an ordered queue's jobs. A place is a number that rises in the order of the queue, and
-- has its turn once no earlier place conflicts with it. It keeps its turn until it is freed. Each change
-- to a place counts as a commit, so a Redis that has all commits after a restart has all places too.
--
-- The keys of one queue, after `order:<length of its name>:<name>:`
--   meta             the sequencer's lease and term, and the epoch; see sequencing.lua
--   places           by place, in MessagePack: its job's label, and the keys that it writes and reads. After the
--                    commit of a batch that has something to send, the place of the job that sends it has the
--                    `members`, and each of those has that `sender` and, once it `has_ended`, says so.
--   writers:<key>    the places that write a key, and
--   readers:<key>    those that read it
--   turns, halted    the places that have their turn, with when they got it or their job died
--   in:<source>      the places whose messages the sequencer has yet to send on, by the queue that has them. In the
--                    work queue each has its message's fingerprint (a digest) and lineage id, by which a redelivery
--                    finds it. A waiting or parked message names its place itself.
--   due:<source>     those of them that have their turn
--   unfinished       the keys whose places are yet to be considered, each with the last reader that was
--
-- A *source* is one of the broker's queues that the sequencer consumes: the work queue, or that of its waiting or its
-- parked jobs. A *step* is one of the sequencer's calls to Redis. A *label* is a job's name and id. Redis serves nobody
-- else during a call, so work counts its cost, in commands, and leaves the rest for later once it `is_over_budget`.

local context = import("context")

local READERS_PER_PAGE = 256
-- A notice of this place asks the sequencer for a step.
local NO_PLACE = 0

local Queue = { SOURCES = { "queue", "waiting", "parked" } }
Queue.__index = Queue

local opened = {}

function Queue.open(name)
  opened[name] = opened[name] or setmetatable({ prefix = context.prefix .. "order:" .. #name .. ":" .. name .. ":" }, Queue)
  return opened[name]
end

function Queue:call(command, key, ...)
  context.add_cost(1)
  return redis.call(command, self.prefix .. key, ...)
end

function Queue:load(place)
  local packed = self:call("HGET", "places", place)
  return packed and context.unpack_keys(packed)
end

function Queue:save(place, job)
  context.mark_call_as_last_commit()
  self:call("HSET", "places", place, cmsgpack.pack(job))
end

-- Calls `visit` with each place and its packed job, from a cursor until the call is over its budget.
-- Returns the next cursor, which is "0" after the last place.
function Queue:scan(cursor, visit)
  repeat
    local page = self:call("HSCAN", "places", cursor, "COUNT", 2)
    for at = 1, #page[2], 2 do
      context.add_cost(1 + #page[2][at + 1] / 512)
      visit(page[2][at], page[2][at + 1])
    end
    cursor = page[1]
  until cursor == "0" or context.is_over_budget()
  return cursor
end

function Queue:first(line) return self:call("ZRANGE", line, 0, 0)[1] end

-- Iterates over the lines in which an earlier place keeps `place` from its turn. It gives the first
-- place of each, the line and its key. A write key is looked at twice, for its writers and then for its readers, and
-- a read key only for its writers.
function Queue:blockers(place, job)
  local number, writes, at = tonumber(place), #job.writes, 0
  return function()
    while at < 2 * writes + #job.reads do
      at = at + 1
      local key = at <= 2 * writes and job.writes[math.ceil(at / 2)] or job.reads[at - 2 * writes]
      local line = (at <= 2 * writes and at % 2 == 0 and "readers:" or "writers:") .. key
      local first = self:first(line)
      if first and tonumber(first) < number then return first, line, key end
    end
  end
end

-- Returns the sequencer's queue that has the place's message, or nothing if the message has been sent on.
function Queue:source_of(place)
  for _, source in ipairs(Queue.SOURCES) do
    if self:call("HEXISTS", "in:" .. source, place) == 1 then return source end
  end
end

function Queue:give_turn(place, source)
  self:call("SADD", "due:" .. source, place)
  return self:call("ZADD", "turns", "NX", context.integer(context.now), place) == 1
end

-- `listener` is the name, "<session>.<rest>", under which the sequencer gets notices. They have the form of a
-- lock's notices, so `token` carries the place and `retry_ms` carries `took_ms`.
function Queue:notify_sequencer(place, took_ms)
  self.listener = self.listener or self:call("HGET", "meta", "listener")
  if not self.listener then return end
  local session = string.match(self.listener, "^[^.]*")
  context.notices[session] = context.notices[session] or {}
  table.insert(context.notices[session], { owner = self.listener, token = tonumber(place), retry_ms = took_ms })
end

-- Gives a place its turn if nothing is in its way. The sequencer gets a notice, which says how long the job before
-- held its keys. If it misses the notice, it finds the place among those that are due. `pass` has that time as
-- `took_ms`, and the places that have been `considered` since a line last changed. Where the time is not known,
-- `took_ms` is the clock's own value, and so reads as very long.
function Queue:consider(place, pass)
  if pass.considered[place] then return end
  pass.considered[place] = true
  local source = self:source_of(place)
  local job = source and not self:call("ZSCORE", "turns", place) and self:load(place)
  if job and not self:blockers(place, job)() and self:give_turn(place, source) then self:notify_sequencer(place, pass.took_ms) end
end

-- Leaves a key for the sequencer's next step, with the last of its readers that has been considered.
function Queue:postpone(key, last_reader)
  self:call("HSET", "unfinished", key, last_reader)
  if not self.has_postponed then self:notify_sequencer(NO_PLACE, 0) end
  self.has_postponed = true
end

-- Considers a key's first writer, and the readers before it that come after the place `last_reader`.
function Queue:advance_key(key, last_reader, pass)
  local writer = self:first("writers:" .. key)
  if writer then self:consider(writer, pass) end
  local before = writer and "(" .. writer or "+inf"
  local readers = self:call("ZRANGEBYSCORE", "readers:" .. key, "(" .. last_reader, before, "LIMIT", 0, READERS_PER_PAGE)
  context.add_cost(#readers / 8)
  for at, reader in ipairs(readers) do
    self:consider(reader, pass)
    if at == READERS_PER_PAGE or at < #readers and context.is_over_budget() then return self:postpone(key, reader) end
  end
end

-- Considers the places that may have waited for one that has left these keys.
function Queue:advance(keys, took_ms)
  local pass = { took_ms = took_ms, considered = {} }
  for _, key in ipairs(keys.writes) do
    if context.is_over_budget() then self:postpone(key, "0") else self:advance_key(key, "0", pass) end
  end
  -- No reader waits for a reader.
  for _, key in ipairs(keys.reads) do
    local writer = self:first("writers:" .. key)
    if writer and context.is_over_budget() then
      self:postpone(key, "0")
    elseif writer then
      self:consider(writer, pass)
    end
  end
end

-- Goes on with the keys that earlier calls have postponed. Returns whether any are left.
function Queue:advance_unfinished()
  local pass = { took_ms = context.now, considered = {} }
  self.has_postponed = true
  repeat
    local key, last_reader = unpack(self:call("HRANDFIELD", "unfinished", 1, "WITHVALUES"))
    if not key then return false end
    self:call("HDEL", "unfinished", key)
    self:advance_key(key, last_reader, pass)
  until context.is_over_budget()
  return true
end

function Queue:leave_lines(place, keys)
  for _, key in ipairs(keys.writes) do self:call("ZREM", "writers:" .. key, place) end
  for _, key in ipairs(keys.reads) do self:call("ZREM", "readers:" .. key, place) end
end

-- Takes a place out of `source`. Returns whether it was there, and whether it was due.
function Queue:leave_source(place, source)
  if self:call("HDEL", "in:" .. source, place) == 0 then return false end
  context.mark_call_as_last_commit()
  return true, self:call("SREM", "due:" .. source, place) == 1
end

-- Notes that a place's message has been sent on, or needs no sending any more.
function Queue:leave_sources(place)
  for _, source in ipairs(Queue.SOURCES) do
    if self:leave_source(place, source) then return end
  end
end

-- Tells the sequencer to look again at which places wait behind a halt.
function Queue:note_halts() self:call("HSET", "meta", "halts", context.integer(context.next_token())) end

function Queue:remove(place, job)
  context.mark_call_as_last_commit()
  self:call("HDEL", "places", place)
  self:leave_lines(place, job)
  self:leave_sources(place)
  if self:call("ZREM", "turns", place) == 0 and self:call("ZREM", "halted", place) == 1 then self:note_halts() end
end

-- Ends a place whatever its job is doing, and gives the next their turn.
function Queue:give_up(place, job, took_ms)
  self:remove(place, job)
  self:advance(job, took_ms or context.now)
  for _, member in ipairs(job.members or {}) do
    local member_job = self:load(member)
    if member_job and member_job.has_ended and member_job.sender == place then self:give_up(member, member_job, took_ms) end
  end
end

-- Ends the place of a job that has sent all that it has to. What a batch sends is in order with each of its
-- jobs, so a member's place lasts as long as its sender's. Safe to repeat. Returns whether there was such a place.
function Queue:free(place, took_ms)
  local job = self:load(place)
  if not job then return false end
  if job.sender and self:call("HEXISTS", "places", job.sender) == 1 then
    job.has_ended = true
    self:save(place, job)
  else
    -- A sequencer of format 1 may have stopped between forwarding a message and acking the original, which then comes
    -- again. The fingerprint outlives the place so that the original gets the same number: the job's record is named by
    -- that number, and shows that it is done. Format 1 is the earlier layout of the data, and its places are below
    -- `migrated_at`.
    local fingerprint = tonumber(place) < context.number("migrated_at") and self:call("HGET", "in:queue", place)
    self:give_up(place, job, took_ms)
    if fingerprint then self:call("HSET", "in:queue", place, fingerprint) end
  end
  return true
end

function Queue:add_members(sender, members)
  local sender_job = self:load(sender)
  if not sender_job then return end
  -- A batch that runs again after a crash can have another sender.
  sender_job.members, sender_job.sender, sender_job.has_ended = {}, nil, nil
  for _, number in ipairs(members) do
    local member = context.integer(number)
    local job = self:load(member)
    if job then
      job.sender, job.has_ended = sender, nil
      self:save(member, job)
      table.insert(sender_job.members, member)
    end
  end
  self:save(sender, sender_job)
end

-- Carries out a commit's `PlaceChange`s. A change has `members` if its job sends for a whole batch, and `frees` if its
-- job has nothing to send. The commit's token is the time of its grant, in microseconds.
function Queue.commit(changes, token)
  local took_ms = math.max(math.floor((context.now_us - token) / 1000), 0)
  for _, change in ipairs(changes) do
    if change.members then Queue.open(change.queue):add_members(context.integer(change.place), change.members) end
  end
  for _, change in ipairs(changes) do
    if change.frees then Queue.open(change.queue):free(context.integer(change.place), took_ms) end
  end
end

return Queue
