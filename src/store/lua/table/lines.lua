-- Granting and waiting. A request gets all of its locks or none. While it waits it stands in the
-- line of one lock that blocks it, so a stuck key holds up nobody who does not need that key. After
-- MAX_MOVES changes of line it stands in all of its lines: no later request can then pass it, and
-- as the oldest waiter waits only for holders, nobody starves or deadlocks.

local context, state = import("context"), import("state")
local locks, requests = import("locks"), import("requests")
local integer, line_key = context.integer, locks.line_key
local WRITE, READ, LIMIT = locks.WRITE, locks.READ, locks.LIMIT

local MAX_MOVES = 3
local MAX_LOCKS_CONSIDERED = 1000
-- Past this many bytes a notice carries no state or record, as Redis drops a subscriber that lags.
local MAX_NOTICE = 16384

local lines = {}

-- All that a request asks for, as { name, mode }. The limit is last, so that a job that needs a
-- busy key waits in the key's line and not in the limit's.
local function claims_of(request)
  local claims = {}
  for _, name in ipairs(request.writes) do claims[#claims + 1] = { name = name, mode = WRITE } end
  for _, name in ipairs(request.reads) do claims[#claims + 1] = { name = name, mode = READ } end
  if request.limit then claims[#claims + 1] = { name = request.limit.name, mode = LIMIT } end
  return claims
end

local function stands_in(request, name)
  return request.line ~= nil and (request.moves >= MAX_MOVES or request.line == name)
end

function lines.join(request)
  for _, claim in ipairs(claims_of(request)) do
    if stands_in(request, claim.name) then
      redis.call("ZADD", line_key(claim.name), integer(request.ticket), claim.mode .. request.owner)
    end
  end
end

function lines.leave(request)
  if not request.line then return end
  for _, claim in ipairs(claims_of(request)) do
    if stands_in(request, claim.name) then
      redis.call("ZREM", line_key(claim.name), claim.mode .. request.owner)
      locks.touch(claim.name)
    end
  end
  request.line = nil
end

-- Ends a request, whether it holds or waits.
function lines.drop(request)
  requests.forget(request.owner)
  if request.token then locks.let_go(request) else lines.leave(request) end
end

-- The request that an entry of this line stands for, unless it has expired.
local function waiter_at(name, entry)
  local request = requests.load(string.sub(entry, 2))
  if request and stands_in(request, name) then return request end
end

-- When the first older, conflicting waiter expires; nil if there is none. Dead ones are removed.
local function queued_until(claim, ticket)
  local line, passed = line_key(claim.name), 0
  local before = ticket and "(" .. integer(ticket) or "+inf"
  local page = claim.mode == READ and 64 or 1
  repeat
    local entries = redis.call("ZRANGEBYSCORE", line, "-inf", before, "LIMIT", passed, page)
    for _, entry in ipairs(entries) do
      if claim.mode == READ and string.sub(entry, 1, 1) == READ then
        passed = passed + 1
      else
        local waiter = waiter_at(claim.name, entry)
        if waiter then return waiter.expires end
        redis.call("ZREM", line, entry)
        locks.touch(claim.name)
      end
    end
  until #entries < page
end

-- When the claim may clear by itself, and whether that is a rate's word; nil if it can be granted now.
local function blocked_until(request, claim, passed)
  if claim.mode ~= LIMIT then
    return locks.held_until(claim.name, claim.mode) or not passed[claim.name] and queued_until(claim, request.ticket)
  end
  local limit = request.limit
  local busy = queued_until(claim, request.ticket) or limit.running and locks.readers_until(limit.name, limit.running)
  return busy or locks.paced_until(limit), not busy
end

-- A claim that blocks the request, as `blocked_until` has it. One whose line it stands in is preferred.
local function find_blocker(request, passed)
  if not request.limit and locks.are_unwanted(request, passed) then return nil end
  local claims = claims_of(request)
  for i, claim in ipairs(claims) do
    if claim.name == request.line then claims[1], claims[i] = claim, claims[1] end
  end
  for _, claim in ipairs(claims) do
    local time, paced = blocked_until(request, claim, passed)
    if time then return claim, time, paced end
  end
end

-- The state of the keys after the first `skipped`, as far as the call has room for it.
local function state_page(request, keys, skipped)
  local page = {}
  repeat
    local at = skipped + #page + 1
    page[#page + 1], state.room = keys[at], state.room - state.size(keys, at, at)
  until at >= #keys or state.size(keys, at + 1, at + 1) > state.room
  local is = skipped + #page < #keys and "partial" or "granted"
  return { is = is, token = request.token, skipped = skipped, state = requests.read_state(page) }
end

-- What a request that holds its locks is told, if its owner has the state of its first `skipped` keys.
-- State is measured before it is read.
function lines.granted(request, skipped)
  local keys = requests.state_keys(request)
  local size = state.size(keys, 1, #keys)
  if requests.session_of(request.owner) ~= context.session then
    if size > MAX_NOTICE or size > state.room then return { is = "ready" } end
  elseif size > state.bound then
    lines.drop(request)
    return { is = "oversized", size = size }
  end
  if state.room <= 0 then return { is = "ready" } end
  -- An optimistic request holds no key, so its state could change between two pages.
  if (skipped or size > state.room) and not request.optimistic then return state_page(request, keys, skipped or 0) end
  state.room = state.room - size

  local answer = { is = "granted", token = request.token, state = requests.read_state(keys) }
  if request.optimistic then
    answer.versions = {}
    for i, value in ipairs(answer.state) do answer.versions[i] = redis.sha1hex(value) end
  end
  return answer
end

local function grant(request)
  lines.leave(request)
  request.token = context.next_token()
  -- Saved first, so that a release can undo a grant that Redis refuses halfway.
  requests.save(request)
  locks.hold(request)
  locks.spend_rate(request.limit)
  return lines.granted(request)
end

-- Settles what can be settled for a request that holds nothing: a duplicate, a grant, or a wait.
-- It may pass the waiters of the locks in the set `passed`.
function lines.consider(request, passed)
  if context.closed and context.closed ~= "full" or requests.lacks_state(request) then
    lines.drop(request)
    return { is = context.closed and "closed" or "lost" }
  end
  local record = requests.earlier_record(request)
  if record then
    lines.drop(request)
    return { is = "duplicate", record = record }
  end

  local blocker, time, paced = find_blocker(request, passed)
  if not blocker then return grant(request) end
  if blocker.name ~= request.line then
    local moves = request.line and request.moves + 1 or 0
    if moves < MAX_MOVES then lines.leave(request) end
    request.ticket, request.moves, request.line = request.ticket or context.next_token(), moves, blocker.name
    requests.save(request)
    lines.join(request)
  end
  return { is = "waiting", line = blocker.name, retry_ms = math.max(time - context.now, 0) + 1, paced = paced }
end

local function notify(owner, answer)
  local session = requests.session_of(owner)
  if #(answer.record or "") > MAX_NOTICE and session ~= context.session then answer = { is = "ready" } end
  answer.owner = owner
  context.notices[session] = context.notices[session] or {}
  table.insert(context.notices[session], answer)
end

-- How many more waiters this call may serve, and how many more locks of waiters it may look at.
local effort, locks_left
-- By owner, the requests that have been considered and still wait. One that stands in all of its lines
-- is met in each of them, and is considered again only in the line for which it waits.
local still_waiting

-- Offers the lock to its line, oldest first, up to a waiter that holds back all who follow.
-- Returns true if the call's effort ran out before that.
local function advance(name)
  if locks.held_until(name, READ) then return false end
  local passed = 0
  while true do
    local entry = redis.call("ZRANGE", line_key(name), passed, passed)[1]
    if not entry then return false end
    local mode, known = string.sub(entry, 1, 1), still_waiting[string.sub(entry, 2)]
    local waits_elsewhere = known and known.line ~= name
    if not waits_elsewhere and (effort <= 0 or locks_left <= 0) then return true end
    local request = known or waiter_at(name, entry)
    -- A reader that waits in another line is considered when that one moves. Here it only has to be passed.
    if request and mode == READ and request.line ~= name then
      still_waiting[request.owner] = request
    elseif request and not waits_elsewhere then
      locks_left = locks_left - #request.writes - #request.reads
      local line = request.line
      local succeeded, answer = pcall(lines.consider, request, { [name] = passed == 0 })
      -- Its owner meets the same error when it asks, and then gives the request up.
      if not succeeded then answer = { is = "ready" } end
      still_waiting[request.owner] = answer.is == "waiting" and request or nil
      -- A waiter that stays put needs no word, unless it must set a timer for its limit.
      if answer.is ~= "waiting" or request.line ~= line or mode == LIMIT then notify(request.owner, answer) end
      if not succeeded or answer.is == "granted" and mode == WRITE then return false end
    end
    if request and stands_in(request, name) then
      if mode ~= READ or request.line == name then return false end
      passed = passed + 1
    else
      -- Redis cannot end a script that writes, so this loop must be sure that the entry is gone.
      redis.call("ZREM", line_key(name), entry)
      effort = effort - 1
    end
  end
end

-- Advances the lines in `context.changed`, and those that this changes in turn, until it has served
-- `most` waiters. Returns the keys of the lines that are left for the next call.
function lines.advance_all(most)
  local unfinished, name_starts = {}, #line_key("") + 1
  effort, locks_left, still_waiting = most, MAX_LOCKS_CONSIDERED, {}
  while #context.changed > 0 do
    local keys, seen = context.changed, {}
    context.changed = {}
    for _, key in ipairs(keys) do
      if not seen[key] and redis.pcall("EXISTS", key) == 1 then
        local succeeded, is_cut_short = pcall(advance, string.sub(key, name_starts))
        if succeeded and is_cut_short then table.insert(unfinished, key) end
      end
      seen[key] = true
    end
  end
  return unfinished
end

return lines
