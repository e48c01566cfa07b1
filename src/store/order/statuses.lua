-- Gives a sequencer's step the status of each message that it asks about, after creating the places that are new.
-- places.lua describes the queue's keys, and `StepMessage` and `PlaceStatus` in sequencing.rs the input and the output.

local context = import("context")

-- The search for a halt follows at most this many places.
local MAX_CHAIN = 64
local TURN, SENT, NONE = { is = "turn" }, { is = "sent" }, {}

-- Returns a function that tells whether a place is halted, or waits behind one that is.
-- Where it would take long to find out it says no, and the job merely waits in another queue.
local function halt_finder(queue)
  local known, has_halts = {}, queue:call("EXISTS", "halted") == 1
  local function leads_to_halt(place, depth)
    if not has_halts or known[place] ~= nil then return known[place] end
    if queue:call("ZSCORE", "halted", place) then
      known[place] = true
    elseif depth < MAX_CHAIN and not context.is_over_budget() then
      known[place] = false
      for blocker in queue:blockers(place, queue:load(place)) do
        known[place] = leads_to_halt(blocker, depth + 1) or false
        if known[place] or context.is_over_budget() then break end
      end
    end
    return known[place]
  end
  return leads_to_halt
end

-- By the fingerprint, a digest, a redelivery finds its place again. By the lineage's id it is then told from an equal message.
local function identity_of(message) return message.fingerprint .. " " .. message.lineage_id end

local function add_pair(list, first, second) list[#list + 1], list[#list + 2] = first, second end

-- Creates the missing places of the messages that say `is_new`, and marks those messages as `is_created`. Returns the job
-- of each place that exists now.
local function create_places(queue, messages, places)
  local job_of, new_places, new_jobs, packed_jobs, in_source = {}, {}, {}, {}, {}
  for at, packed in ipairs(queue:call("HMGET", "places", unpack(places))) do
    local place, message = places[at], messages[at]
    if packed then
      job_of[place] = context.unpack_keys(packed)
    elseif message.is_new and not job_of[place] then
      local job = { label = message.label, writes = message.writes, reads = message.reads }
      job_of[place], message.is_created = job, true
      new_places[#new_places + 1], new_jobs[#new_jobs + 1] = place, job
      add_pair(packed_jobs, place, cmsgpack.pack(job))
      in_source[message.source] = in_source[message.source] or {}
      add_pair(in_source[message.source], place, message.overflow or identity_of(message))
    end
  end
  if #new_places == 0 then return job_of end

  context.mark_call_as_last_commit()
  local lines, places_of = queue.lines_of(new_places, new_jobs)
  for _, line in ipairs(lines) do
    local members = {}
    for _, place in ipairs(places_of[line]) do add_pair(members, place, place) end
    queue:call("ZADD", line, unpack(members))
  end
  for source, identities in pairs(in_source) do queue:call("HSET", "in:" .. source, unpack(identities)) end
  -- This comes last. If a command above raises, a place with no source would pass for one whose message has been sent on.
  queue:call("HSET", "places", unpack(packed_jobs))
  return job_of
end

-- Notes where the message of an older place is now, and returns that source. It returns nil if a copy has been sent on.
local function note_source(queue, place, message)
  local source = queue:source_of(place)
  local is_elsewhere = message.source ~= source or source == "waiting" and queue:overflow_of(place) ~= message.overflow
  if source and message.source ~= "queue" and is_elsewhere then
    queue:move(place, source, message.source, message.overflow)
    return message.source
  end
  -- A redelivery may have been given another lineage than the place had.
  if source == "queue" then queue:call("HSET", "in:queue", place, identity_of(message)) end
  return source
end

-- Returns a place's status and its predecessors, and gives it its turn if nothing is in its way.
local function status_of(queue, place, job, source, firsts, leads_to_halt)
  local ahead, is_behind_halt, predecessors = 0, false, {}
  for blocker, line in queue:blockers(place, job, firsts) do
    -- The place has a rank in this line only if it is a writer that waits for writers.
    local rank = queue:call("ZRANK", line, place)
    ahead = math.max(ahead, rank or queue:call("ZCOUNT", line, "-inf", "(" .. place))
    is_behind_halt = is_behind_halt or leads_to_halt(blocker, 0)
    if rank and predecessors then
      local before = context.integer(rank - 1)
      predecessors[#predecessors + 1] = tonumber(queue:call("ZRANGE", line, before, before)[1])
    else
      predecessors = nil
    end
  end
  if ahead > 0 then return { is = is_behind_halt and "halted" or "waiting", ahead = ahead }, predecessors end
  queue:give_turn(place, source)
  return TURN
end

-- Returns the list of statuses, and the list of each place's predecessors.
return function(queue, messages)
  local places, statuses, predecessors = {}, {}, {}
  for at, message in ipairs(messages) do
    places[at] = context.integer(message.place)
    if message.source ~= "queue" then message.source, message.overflow = queue.split_source(message.source) end
  end
  local job_of, firsts, leads_to_halt = create_places(queue, messages, places), {}, halt_finder(queue)
  for at, message in ipairs(messages) do
    for _, number in ipairs(message.outdated_places or NONE) do
      local outdated = context.integer(number)
      if queue:source_of(outdated) == "queue" then queue:call("HSET", "in:queue", outdated, message.fingerprint) end
    end
    local place, job = places[at], job_of[places[at]]
    local source = job and (message.is_created and message.source or note_source(queue, place, message))
    if source then
      statuses[at], predecessors[at] = status_of(queue, place, job, source, firsts, leads_to_halt)
    else
      -- With no job, the place was freed. If its job is done, the job's record stops this copy.
      statuses[at] = job and SENT or TURN
    end
    predecessors[at] = predecessors[at] or NONE
  end
  return statuses, predecessors
end
