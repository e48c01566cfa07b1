-- The operations on an ordered queue, each with `queue` and `verb`. All are safe to repeat.
-- An answer's `result` is what the verb returns, in MessagePack; sequencing.rs and places.rs have the types of both.
--
-- A *source* is a queue in the broker that the sequencer reads: "queue" is the work queue, and "waiting" and "parked"
-- hold the jobs with a long wait and those behind a halt. The overflow queues count as "waiting". An *epoch* here is the queue's own, not the namespace's: a
-- new one begins when Redis may have lost places. The namespace's `places_since` changes at each such loss.
--
-- `queue:call` runs a command on one of the queue's keys, which places.lua describes in full:
--   places           each place's job: its label (name and id) and its keys, whose lines are `writers:` and `readers:`
--   turns, halted    the places that have their turn, and those of halts, each with the time at which that began
--   in:<source>      the places whose messages are in that source, and are yet to be sent on
--   due:<source>     those of them that have their turn
--   unfinished       the keys whose next places are yet to get their turn, as a call was over its budget of work
--
-- The fields of the queue's own hash `meta`, which is not the namespace's meta hash (that is KEYS[1]):
--   leader, expires  the session that has the lease, and when that ends
--   others           how many other consumers it waits for
--   term, serial     its term, once it consumes, and the latest step of that
--   listener         the owner under which it gets the notices of turns
--   last             the latest place
--   server, epoch    the namespace's `places_since` when the epoch began, and the last place before it
--   clearing         a cursor, while the places of an earlier epoch are removed
--   unread           set while the broker may have waiting messages of which Redis knows nothing
--   blocked          set while the broker does not take the copies of jobs that have their turn
--   halts            changes whenever a halt begins or ends

local context, Queue = import("context"), import("places")
local integer = context.integer

-- A *survey* shows the sequencer the turns whose notices it has missed, and lists at most MAX_DUE places of a source.
local MAX_DUE = 2048

local verbs = {}

local function read_meta(queue)
  local meta, flat = {}, queue:call("HGETALL", "meta")
  for i = 1, #flat, 2 do meta[flat[i]] = flat[i + 1] end
  if (tonumber(meta.expires) or 0) <= context.now then meta.vacant = true end
  return meta
end

local function summarize(queue, meta)
  local oldest = queue:call("ZRANGE", "turns", 0, 0, "WITHSCORES")[2]
  local turns, halted = queue:call("ZCARD", "turns"), queue:call("ZCARD", "halted")
  local blocked = 0
  for _, source in ipairs(meta.blocked and Queue.SOURCES or {}) do blocked = blocked + queue:call("SCARD", "due:" .. source) end
  return {
    sequencer = not meta.vacant and meta.leader or nil,
    other_consumers = not meta.vacant and tonumber(meta.others) or 0,
    epoch = tonumber(meta.epoch),
    running = math.max(turns - blocked, 0),
    blocked = blocked,
    halted = halted,
    waiting = math.max(queue:call("HLEN", "places") - turns - halted, 0),
    parked = queue:call("HLEN", "in:parked"),
    oldest_turn_ms = oldest and math.max(context.now - tonumber(oldest), 0) or 0,
  }
end

-- Lists some of the places that have their turn and are yet to be sent on, by the source or the overflow queue that has them.
local function survey(queue, meta)
  local due, due_in_overflow = {}, {}
  for i, source in ipairs(Queue.SOURCES) do
    due[i] = {}
    for _, place in ipairs(queue:call("SRANDMEMBER", "due:" .. source, MAX_DUE)) do
      local overflow = source == "waiting" and queue:overflow_of(place)
      if overflow then
        table.insert(due_in_overflow, { tonumber(overflow), tonumber(place) })
      else
        table.insert(due[i], tonumber(place))
      end
    end
  end
  return { summary = summarize(queue, meta), due = due, due_in_overflow = due_in_overflow }
end

-- Removes some of the places, and returns true once all have been looked at.
local function clear(queue, cursor, keeps_halts)
  cursor = queue:scan(cursor, function(place, packed)
    if not (keeps_halts and queue:call("ZSCORE", "halted", place)) then queue:remove({ place }, { context.unpack_keys(packed) }) end
  end)
  if cursor ~= "0" then
    queue:call("HSET", "meta", "clearing", cursor)
    return false
  end
  queue:call("HDEL", "meta", "clearing")
  queue:call("DEL", "unfinished")
  return true
end

-- Whether Redis is sure to have all that it confirmed in this epoch. After a restart of Redis, `unchecked_replicas`
-- lists the replicas that ran at the time, and have yet to show that no place is missing.
local function has_all_places(meta) return meta.server == context.get("places_since") and not context.get("unchecked_replicas") end

-- Takes or renews the lease. A term begins only when no other consumer is left on the broker: one
-- that is frozen or cut off still holds messages, which are older than any that the queue has.
function verbs.lead(queue, operation)
  local meta = read_meta(queue)
  -- The caller has seen places that were given after this data was saved, so those here are out of date.
  if operation.known_epoch > (tonumber(meta.epoch) or math.huge) then
    meta.server = nil
    queue:call("HDEL", "meta", "server")
  end
  if not meta.vacant and meta.leader ~= context.session then return { is = "following", summary = summarize(queue, meta) } end
  -- The namespace's field `orders` is the version of the operator's controls. A new one makes the replicas that do not
  -- order this queue learn that it has places, which they `retire` once nobody has the lease.
  if not meta.leader then redis.call("HSET", KEYS[1], "orders", integer(context.next_token())) end
  if meta.leader ~= context.session then queue:call("HDEL", "meta", "term", "listener") end
  meta.leader, meta.vacant, meta.others = context.session, false, operation.others or 0
  queue:call("HSET", "meta", "leader", meta.leader, "expires", integer(context.now + operation.lease), "others", meta.others)
  local waiting = { is = "waiting", summary = summarize(queue, meta) }
  if operation.others ~= 0 or context.get("unchecked_replicas") then return waiting end

  local last = math.max(tonumber(meta.last) or 0, operation.known_epoch, context.now_us)
  if not has_all_places(meta) then
    meta.epoch, meta.clearing = integer(last), "0"
    queue:call("HSET", "meta", "server", context.get("places_since"), "epoch", meta.epoch, "unread", meta.epoch)
  end
  if meta.clearing and not clear(queue, meta.clearing, true) then
    waiting.is = "clearing"
    return waiting
  end
  -- This tells whether the queue has had no term since the namespace was migrated from the older layout of its keys.
  local is_first_term = (tonumber(meta.last) or 0) < context.number("migrated_at")
  local term, unsent, flat = context.next_token(), {}, queue:call("HGETALL", "in:queue")
  queue:call("HSET", "meta", "term", integer(term), "serial", 0, "listener", operation.listener, "last", integer(last))
  for i = 1, #flat, 2 do
    local fingerprint, lineage_id = string.match(flat[i + 1], "^(%S*) ?(%S*)$")
    table.insert(unsent, { place = tonumber(flat[i]), fingerprint = fingerprint, lineage_id = lineage_id ~= "" and lineage_id or nil })
  end
  return { is = "leading", summary = summarize(queue, meta), term = term, last = last, unsent = unsent, is_first_term = is_first_term }
end

function verbs.resign(queue)
  if queue:call("HGET", "meta", "leader") == context.session then queue:call("HDEL", "meta", "expires", "term", "listener") end
  return true
end

-- Carries out one step of the sequencer, and renews its lease.
function verbs.step(queue, operation)
  local meta = read_meta(queue)
  local is_current = meta.term == integer(operation.term) and tonumber(meta.serial) < operation.serial
  if not (is_current and has_all_places(meta)) then return { is_deposed = true } end
  if context.closed == "full" then error("it is out of memory (maxmemory)", 0) end
  meta.vacant = false
  queue:call("HSET", "meta", "serial", operation.serial, "expires", integer(context.now + operation.lease), "last", integer(operation.last))
  if operation.is_blocked ~= (meta.blocked ~= nil) then
    meta.blocked = operation.is_blocked or nil
    if meta.blocked then queue:call("HSET", "meta", "blocked", 1) else queue:call("HDEL", "meta", "blocked") end
  end

  -- A move tells of a copy that the broker has confirmed: in the source `to`, or else in the queue that replicas read.
  local sent = {}
  for _, moved in ipairs(operation.moves) do
    if moved.to then
      queue:move(integer(moved.place), Queue.split_source(moved.from), Queue.split_source(moved.to))
    else
      sent[#sent + 1] = integer(moved.place)
    end
  end
  queue:leave_sources(sent)
  local result = { lost = {}, halts = tonumber(meta.halts) }
  if #operation.messages > 0 then result.statuses, result.predecessors = import("statuses")(queue, operation.messages) end
  -- Each of `lost` is a place, and the source that should have its message but does not. Such a place is given up.
  -- If the call's time runs out here, the next survey finds the remaining lost places again.
  for _, lost in ipairs(operation.lost) do
    local place, source, overflow = integer(lost[1]), Queue.split_source(lost[2])
    if queue:source_of(place) == source and queue:overflow_of(place) == overflow then
      local job = queue:load(place)
      table.insert(result.lost, job.label)
      queue:give_up({ place }, { job })
    end
    if context.is_over_budget() then break end
  end
  result.has_more = queue:advance_unfinished()
  -- `has_read` is the value of `unread` for which the sequencer has read all waiting messages.
  if operation.has_read and meta.unread == integer(operation.has_read) then
    meta.unread = nil
    queue:call("HDEL", "meta", "unread")
  end
  result.unread = tonumber(meta.unread)
  if operation.wants_survey then result.survey = survey(queue, meta) end
  return result
end

-- Frees the place of a job that has ended. The sequencer is told for how many milliseconds it had its turn.
function verbs.free(queue, operation)
  local place = integer(operation.place)
  return queue:free({ place }, math.max(context.now - (tonumber(queue:call("ZSCORE", "turns", place)) or 0), 0))
end

-- Moves a place between `turns` and `halted`. Returns whether it is in `to` now. The move counts as a commit, though no
-- job commits, so that a Redis which later lacks it is known to have lost data.
local function move_between_sets(queue, place, from, to)
  if queue:call("ZREM", from, place) == 1 then
    queue:call("ZADD", to, integer(context.now), place)
    queue:leave_sources({ place })
    queue:note_halts()
    context.mark_call_as_last_commit()
  end
  return queue:call("ZSCORE", to, place) ~= false
end

function verbs.halt(queue, operation) return move_between_sets(queue, integer(operation.place), "turns", "halted") end

function verbs.resume(queue, operation) return move_between_sets(queue, integer(operation.place), "halted", "turns") end

-- Removes the places of a queue that is not ordered any more. Returns "ordered" while a replica has the lease,
-- "clearing" while places are left, and then "clear". With `is_empty`, the queue's meta hash is deleted too.
function verbs.retire(queue, operation)
  local meta = read_meta(queue)
  if not meta.vacant then return "ordered" end
  queue:call("HDEL", "meta", "server", "term", "listener", "blocked")
  if not clear(queue, not meta.server and meta.clearing or "0", false) then return "clearing" end
  if operation.is_empty then queue:call("DEL", "meta") end
  return "clear"
end

function verbs.summary(queue) return summarize(queue, read_meta(queue)) end

return function(operation)
  local verb = verbs[operation.verb] or import("halts")[operation.verb]
  return { result = cmsgpack.pack(verb(Queue.open(operation.queue), operation)) }
end
