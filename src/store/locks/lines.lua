-- Grants lock requests, or makes them wait. A request gets all of its locks or none. While it waits it stands in
-- the line of one lock that blocks it, so a stuck key holds up nobody who does not need that key. Its *ticket*
-- fixes its age among the waiters. After MAX_MOVES changes of line it stands in all of its lines: no later request
-- can then pass it, and as the oldest waiter waits only for holders, nobody starves or deadlocks.
--
-- A request has a `token` only once it is granted. A line is a sorted set, whose members are a mode's letter followed
-- by an owner. The answer "ready" tells the owner to ask again for its real answer.

local context, state = import("context"), import("state")
local locks, requests = import("locks"), import("requests")
local integer, line_key = context.integer, locks.line_key
local WRITE, READ, LIMIT = locks.WRITE, locks.READ, locks.LIMIT

local MAX_MOVES = 3
local MAX_LOCKS_CONSIDERED = 1000
local MAX_KEYS_AT_ONCE = 32
-- Past this many bytes a notice carries no state or record, as Redis drops a subscriber that lags.
local MAX_NOTICE = 16384

local lines = {}

-- Lists the locks that a request asks for, each as { name, mode }. The limit is last, so that a job that needs a
-- busy key waits in the key's line and not in the limit's.
local function locks_wanted_by(request)
  local wanted = {}
  for _, name in ipairs(request.writes) do wanted[#wanted + 1] = { name = name, mode = WRITE } end
  for _, name in ipairs(request.reads) do wanted[#wanted + 1] = { name = name, mode = READ } end
  if request.limit then wanted[#wanted + 1] = { name = request.limit.name, mode = LIMIT } end
  return wanted
end

local function stands_in(request, name)
  return request.line ~= nil and (request.moves >= MAX_MOVES or request.line == name)
end

function lines.join(request)
  for _, lock in ipairs(locks_wanted_by(request)) do
    if stands_in(request, lock.name) then
      redis.call("ZADD", line_key(lock.name), integer(request.ticket), lock.mode .. request.owner)
    end
  end
end

function lines.leave(request)
  if not request.line then return end
  for _, lock in ipairs(locks_wanted_by(request)) do
    if stands_in(request, lock.name) then
      redis.call("ZREM", line_key(lock.name), lock.mode .. request.owner)
      locks.mark_line_changed(lock.name)
    end
  end
  request.line = nil
end

-- Ends a request, whether it holds or waits.
function lines.drop(request)
  requests.forget(request.owner)
  if request.token then locks.release_all(request) else lines.leave(request) end
end

-- The request that a member of this line stands for, unless it has expired.
local function waiter_at(name, member)
  local request = requests.load(string.sub(member, 2))
  if request and stands_in(request, name) then return request end
end

-- Returns when the first older, conflicting waiter expires, or nil if there is none. Expired waiters are removed.
local function queued_until(lock, ticket)
  local line, passed = line_key(lock.name), 0
  local before = ticket and "(" .. integer(ticket) or "+inf"
  -- A reader must look past the readers ahead of it, so it fetches many members at once.
  local page = lock.mode == READ and 64 or 1
  repeat
    local members = redis.call("ZRANGEBYSCORE", line, "-inf", before, "LIMIT", passed, page)
    for _, member in ipairs(members) do
      if lock.mode == READ and string.sub(member, 1, 1) == READ then
        passed = passed + 1
      else
        local waiter = waiter_at(lock.name, member)
        if waiter then return waiter.expires end
        redis.call("ZREM", line, member)
        locks.mark_line_changed(lock.name)
      end
    end
  until #members < page
end

-- Returns when the lock may come free by itself, or nil or false if it can be granted now.
-- A limit's running jobs are stored as the readers of a lock with its name, so it is full
-- once it has `running` readers.
local function blocked_until(request, lock, passed)
  if lock.mode ~= LIMIT then
    return locks.held_until(lock.name, lock.mode) or not passed[lock.name] and queued_until(lock, request.ticket)
  end
  local limit = request.limit
  local busy = queued_until(lock, request.ticket) or limit.running and locks.readers_until(limit.name, limit.running)
  return busy or locks.rate_limited_until(limit)
end

-- Returns a lock that blocks the request, and the result of `blocked_until` for it. The lock in whose line the
-- request stands is preferred.
local function find_blocker(request, passed)
  if not request.limit and locks.are_uncontended(request, passed) then return nil end
  local wanted = locks_wanted_by(request)
  for i, lock in ipairs(wanted) do
    if lock.name == request.line then wanted[1], wanted[i] = lock, wanted[1] end
  end
  for _, lock in ipairs(wanted) do
    local time = blocked_until(request, lock, passed)
    if time then return lock, time end
  end
end

-- Answers with the state of the keys after the first `skipped`, as far as the call has room for it.
local function state_page(request, keys, skipped)
  local page = {}
  repeat
    local at = skipped + #page + 1
    page[#page + 1], state.bytes_left = keys[at], state.bytes_left - state.size(keys, at, at)
  until at >= #keys or state.size(keys, at + 1, at + 1) > state.bytes_left
  local is = skipped + #page < #keys and "partial" or "granted"
  return { is = is, token = request.token, skipped = skipped, state = requests.read_state(page) }
end

-- Returns the answer for a request that holds its locks, and whose owner has the state of its first `skipped` keys.
-- State is measured before it is read.
function lines.granted(request, skipped)
  local keys = requests.state_keys(request)
  local size = state.size(keys, 1, #keys)
  -- Another session's request is answered in a notice.
  if requests.session_of(request.owner) ~= context.session then
    if size > MAX_NOTICE or size > state.bytes_left then return { is = "ready" } end
  elseif size > state.bound then
    lines.drop(request)
    return { is = "oversized", size = size }
  end
  if state.bytes_left <= 0 then return { is = "ready" } end
  -- An optimistic request holds no key, so its state could change between two pages.
  if (skipped or size > state.bytes_left) and not request.optimistic then return state_page(request, keys, skipped or 0) end
  state.bytes_left = state.bytes_left - size

  local answer = { is = "granted", token = request.token, state = requests.read_state(keys) }
  -- A grant may be sent as a notice, which has no summary to tell of the job types with checkpoints.
  answer.checkpointed_jobs = context.meta.checkpointed_jobs or nil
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

-- Decides whether a request that holds nothing is a duplicate, is granted or waits, and returns its answer. The
-- request may pass the waiters of the locks in the set `passed`.
function lines.grant_or_queue(request, passed)
  -- If Redis is only full, the requests that already stand in line are still served. A new one does not get here
  -- then, as `operations.acquire` has turned it away.
  if context.closed and context.closed ~= "full" or requests.may_have_lost_state(request) then
    lines.drop(request)
    return { is = context.closed and "closed" or "lost" }
  end
  local record = requests.find_record(request)
  if record then
    lines.drop(request)
    return { is = "duplicate", record = record }
  end

  local blocker, time = find_blocker(request, passed)
  if not blocker then return grant(request) end
  if blocker.name ~= request.line then
    local moves = request.line and request.moves + 1 or 0
    if moves < MAX_MOVES then lines.leave(request) end
    request.ticket, request.moves, request.line = request.ticket or context.next_token(), moves, blocker.name
    requests.save(request)
    lines.join(request)
  end
  return { is = "waiting", line = blocker.name, retry_ms = math.max(time - context.now, 0) + 1 }
end

local function notify(owner, answer)
  local session = requests.session_of(owner)
  if #(answer.record or "") > MAX_NOTICE and session ~= context.session then answer = { is = "ready" } end
  answer.owner = owner
  context.notices[session] = context.notices[session] or {}
  table.insert(context.notices[session], answer)
end

-- How many more waiters this call may serve, and how many more locks of waiters it may look at.
local waiters_left, locks_left
-- The requests that have been considered and still wait, by owner. A request that stands in all of its lines is met
-- in each of them, and is considered again only in the line for which it waits.
local still_waiting

-- Offers the lock to its line, oldest first, up to a waiter that holds back all who follow. Returns true if the
-- call reached its bound on waiters or on locks before that.
local function advance(name)
  -- Only a writer conflicts with READ, and while one holds the lock no waiter can have it.
  if locks.held_until(name, READ) then return false end
  local passed = 0
  while true do
    local member = redis.call("ZRANGE", line_key(name), passed, passed)[1]
    if not member then return false end
    local mode, known = string.sub(member, 1, 1), still_waiting[string.sub(member, 2)]
    local waits_elsewhere = known and known.line ~= name
    if not waits_elsewhere and (waiters_left <= 0 or locks_left <= 0) then return true end
    local request = known or waiter_at(name, member)
    -- A reader that waits in another line is considered when that one moves. Here it only has to be passed.
    if request and mode == READ and request.line ~= name then
      still_waiting[request.owner] = request
    elseif request and not waits_elsewhere then
      locks_left = locks_left - #request.writes - #request.reads
      local line = request.line
      -- The head of the line has no older waiter there, so that line need not be searched.
      local succeeded, answer = pcall(lines.grant_or_queue, request, { [name] = passed == 0 })
      -- The request's owner meets the same error when it renews, and then gives the request up.
      if not succeeded then answer = { is = "ready" } end
      still_waiting[request.owner] = answer.is == "waiting" and request or nil
      -- A waiter that stays in its line needs no notice, unless it must set a timer for its limit.
      if answer.is ~= "waiting" or request.line ~= line or mode == LIMIT then notify(request.owner, answer) end
      if not succeeded or answer.is == "granted" and mode == WRITE then return false end
    end
    if request and stands_in(request, name) then
      if mode ~= READ or request.line == name then return false end
      passed = passed + 1
    else
      -- The member may be gone already. If it stayed, this loop would never end, and Redis cannot kill a script
      -- that has written.
      redis.call("ZREM", line_key(name), member)
      waiters_left = waiters_left - 1
    end
  end
end

-- Adds those of keys[first..last] that exist to `found`. Few do, so it halves the range, and passes over a part at one look.
local function find_existing(keys, first, last, found)
  if last - first < MAX_KEYS_AT_ONCE then
    local count = redis.pcall("EXISTS", unpack(keys, first, last))
    if count == 0 then return end
    if first == last then return count == 1 and table.insert(found, keys[first]) end
  end
  local middle = math.floor((first + last) / 2)
  find_existing(keys, first, middle, found)
  find_existing(keys, middle + 1, last, found)
end

-- Advances the lines in `context.changed`, and those that this changes in turn, until it has served
-- `most` waiters. Returns the keys of the lines that are left for the next call.
function lines.advance_all(most)
  local unfinished, name_starts = {}, #line_key("") + 1
  waiters_left, locks_left, still_waiting = most, MAX_LOCKS_CONSIDERED, {}
  while #context.changed > 0 do
    local keys, seen = {}, {}
    find_existing(context.changed, 1, #context.changed, keys)
    context.changed = {}
    for _, key in ipairs(keys) do
      if not seen[key] then
        local succeeded, is_cut_short = pcall(advance, string.sub(key, name_starts))
        if succeeded and is_cut_short then table.insert(unfinished, key) end
      end
      seen[key] = true
    end
  end
  return unfinished
end

return lines
