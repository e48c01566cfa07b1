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
--                    finds it. A waiting or parked message names its place itself. A waiting one has the number of its overflow
--                    queue here, if it is in one.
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
local NONE = {}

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
-- a read key only for its writers. A caller that changes no line meanwhile can keep the first places in `firsts`.
function Queue:blockers(place, job, firsts)
  local number, writes, at = tonumber(place), #job.writes, 0
  return function()
    while at < 2 * writes + #job.reads do
      at = at + 1
      local key = at <= 2 * writes and job.writes[math.ceil(at / 2)] or job.reads[at - 2 * writes]
      local line = (at <= 2 * writes and at % 2 == 0 and "readers:" or "writers:") .. key
      local first = firsts and firsts[line]
      if first == nil then first = self:first(line) or false end
      if firsts then firsts[line] = first end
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

-- Considers the places that may have waited for these jobs, which have left their keys.
function Queue:advance(jobs, took_ms)
  local pass, is_advanced = { took_ms = took_ms, considered = {} }, {}
  for _, job in ipairs(jobs) do
    for _, key in ipairs(job.writes) do
      if not is_advanced[key] then
        is_advanced[key] = true
        if context.is_over_budget() then self:postpone(key, "0") else self:advance_key(key, "0", pass) end
      end
    end
    -- No reader waits for a reader.
    for _, key in ipairs(job.reads) do
      local writer = self:first("writers:" .. key)
      if writer and context.is_over_budget() then
        self:postpone(key, "0")
      elseif writer then
        self:consider(writer, pass)
      end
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

-- Returns the lines of these places' jobs, in the order in which they first come, and the places of each line.
function Queue.lines_of(places, jobs)
  local lines, places_of = {}, {}
  local function add(line, place)
    local in_line = places_of[line]
    if in_line then in_line[#in_line + 1] = place else lines[#lines + 1], places_of[line] = line, { place } end
  end
  for at, job in ipairs(jobs) do
    for _, key in ipairs(job.writes) do add("writers:" .. key, places[at]) end
    for _, key in ipairs(job.reads) do add("readers:" .. key, places[at]) end
  end
  return lines, places_of
end

function Queue:leave_lines(places, jobs)
  local lines, places_of = Queue.lines_of(places, jobs)
  for _, line in ipairs(lines) do self:call("ZREM", line, unpack(places_of[line])) end
end

-- Takes a place out of `source`. Returns whether it was there, and whether it was due.
function Queue:leave_source(place, source)
  if self:call("HDEL", "in:" .. source, place) == 0 then return false end
  context.mark_call_as_last_commit()
  return true, self:call("SREM", "due:" .. source, place) == 1
end

-- The sequencer names an overflow queue "waiting:<number>". Returns the source, and that number or nothing.
function Queue.split_source(name)
  local source, overflow = string.match(name, "^(%a+):?(%d*)$")
  return source, overflow ~= "" and overflow or nil
end

-- Returns the number of the overflow queue that has a waiting place's message, or nothing.
function Queue:overflow_of(place) return string.match(self:call("HGET", "in:waiting", place) or "", "^%d+$") end

function Queue:move(place, from, to, overflow)
  local was_there, was_due = self:leave_source(place, from)
  if was_there then self:call("HSET", "in:" .. to, place, overflow or "") end
  if was_due then self:call("SADD", "due:" .. to, place) end
end

-- Notes that the messages of these places have been sent on, or need no sending any more.
function Queue:leave_sources(places)
  local left = #places
  for _, source in ipairs(Queue.SOURCES) do
    local count = left > 0 and self:call("HDEL", "in:" .. source, unpack(places)) or 0
    if count > 0 then
      context.mark_call_as_last_commit()
      self:call("SREM", "due:" .. source, unpack(places))
    end
    left = left - count
  end
end

-- Tells the sequencer to look again at which places wait behind a halt.
function Queue:note_halts() self:call("HSET", "meta", "halts", context.integer(context.next_token())) end

-- Removes places. Here and below, `jobs` has the job of each of `places`.
function Queue:remove(places, jobs)
  context.mark_call_as_last_commit()
  self:leave_lines(places, jobs)
  self:leave_sources(places)
  local had_turn = self:call("ZREM", "turns", unpack(places))
  if had_turn < #places and self:call("ZREM", "halted", unpack(places)) > 0 then self:note_halts() end
  -- This comes last, so that the places can be removed again if a command above raises.
  self:call("HDEL", "places", unpack(places))
end

-- Ends places whatever their jobs are doing, and gives the next their turn.
function Queue:give_up(places, jobs, took_ms)
  self:remove(places, jobs)
  self:advance(jobs, took_ms or context.now)
  for at, job in ipairs(jobs) do
    for _, member in ipairs(job.members or NONE) do
      local member_job = self:load(member)
      if member_job and member_job.has_ended and member_job.sender == places[at] then self:give_up({ member }, { member_job }, took_ms) end
    end
  end
end

-- Ends the places of jobs that have sent all that they have to. What a batch sends is in order with each of its
-- jobs, so a member's place lasts as long as its sender's. Safe to repeat. Returns whether any of the places existed.
function Queue:free(places, took_ms)
  local ended, jobs, fingerprints, has_found = {}, {}, {}, false
  local migrated_at = context.number("migrated_at")
  for at, packed in ipairs(self:call("HMGET", "places", unpack(places))) do
    local place, job = places[at], packed and context.unpack_keys(packed)
    has_found = has_found or packed ~= false
    if job and job.sender and self:call("HEXISTS", "places", job.sender) == 1 then
      job.has_ended = true
      self:save(place, job)
    elseif job then
      ended[#ended + 1], jobs[#jobs + 1] = place, job
      -- A sequencer of format 1 may have stopped between forwarding a message and acking the original, which then comes
      -- again. The fingerprint outlives the place so that the original gets the same number: the job's record is named by
      -- that number, and shows that it is done. Format 1 is the earlier layout of the data, and its places are below
      -- `migrated_at`.
      fingerprints[place] = migrated_at > 0 and tonumber(place) < migrated_at and self:call("HGET", "in:queue", place) or nil
    end
  end
  if #ended > 0 then self:give_up(ended, jobs, took_ms) end
  for place, fingerprint in pairs(fingerprints) do self:call("HSET", "in:queue", place, fingerprint) end
  return has_found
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

-- Carries out the `PlaceChange`s of one or more commits. A change has `members` if its job sends for a whole batch, and
-- `frees` if its job has nothing to send. `took_ms` is how long one of their jobs had its keys.
function Queue.commit(changes, took_ms)
  local freed = {}
  for _, change in ipairs(changes) do
    local queue, place = Queue.open(change.queue), context.integer(change.place)
    if change.members then queue:add_members(place, change.members) end
    if change.frees then
      freed[queue] = freed[queue] or {}
      table.insert(freed[queue], place)
    end
  end
  for queue, places in pairs(freed) do
    -- A key of the wrong type must keep no place but those that stand in it.
    if not pcall(queue.free, queue, places, took_ms) then
      for _, place in ipairs(places) do pcall(queue.free, queue, { place }, took_ms) end
    end
  end
end

return Queue
