-- Granting and waiting. A request gets all of its locks or none. While it waits it stands in the
-- line of one lock that blocks it, so a stuck key holds up nobody who does not need that key. After
-- MAX_MOVES changes of line it stands in all of its lines: no later request can then pass it, and
-- as the oldest waiter waits only for holders, nobody starves or deadlocks.

-- Past this many bytes a notice does not carry the state, as Redis drops a subscriber that lags.
local MAX_NOTICE = 16384
-- Past this many bytes of state a batch hands out no more, as it might never be answered in time.
local MAX_BATCH_STATE = 8388608
local batch_state = 0

-- By session: what became of its waiting requests.
local notices = {}

local function join_lines(request)
  for _, claim in ipairs(claims_of(request)) do
    if stands_in(request, claim.name) then
      redis.call("ZADD", line_key(claim.name), integer(request.ticket), claim.mode .. request.owner)
      keep_until(line_key(claim.name), request.expires)
    end
  end
end

local function leave_lines(request)
  if not request.line then return end
  for _, claim in ipairs(claims_of(request)) do
    if stands_in(request, claim.name) then
      redis.call("ZREM", line_key(claim.name), claim.mode .. request.owner)
      touch(claim.name)
    end
  end
  request.line = nil
end

local function granted(request)
  if batch_state > MAX_BATCH_STATE then return { is = "ready" } end
  local answer = { is = "granted", token = request.token, state = read_state(request.state) }
  for _, value in ipairs(answer.state) do batch_state = batch_state + #value end
  if request.optimistic then
    answer.versions = {}
    for i, value in ipairs(answer.state) do answer.versions[i] = redis.sha1hex(value) end
  end
  return answer
end

local function grant(request)
  leave_lines(request)
  request.token = next_token()
  hold(request)
  if request.limit and request.limit.interval then spend_rate(request.limit) end
  save(request)
  return granted(request)
end

-- One look settles the usual case: nobody holds or waits for anything that the request needs, and it
-- is no duplicate. If it is the first in a line, those behind it there do not count.
local function is_uncontended(request, first_in)
  if request.limit then return false end
  local keys = { request.record and record_key(request.record) }
  for _, name in ipairs(request.writes) do
    keys[#keys + 1] = writer_key(name)
    keys[#keys + 1] = readers_key(name)
    if name ~= first_in then keys[#keys + 1] = line_key(name) end
  end
  for _, name in ipairs(request.reads) do
    keys[#keys + 1] = writer_key(name)
    if name ~= first_in then keys[#keys + 1] = line_key(name) end
  end
  return #keys == 0 or redis.call("EXISTS", unpack(keys)) == 0
end

-- A claim that blocks the request, and until when. One whose line it stands in is preferred.
local function find_blocker(request)
  local claims = claims_of(request)
  for i, claim in ipairs(claims) do
    if claim.name == request.line then claims[1], claims[i] = claim, claims[1] end
  end
  for _, claim in ipairs(claims) do
    local time = blocked_until(request, claim)
    if time then return claim, time end
  end
end

-- Settles what can be settled for a request that holds nothing: a duplicate, a grant, or a wait.
local function consider(request)
  local record = request.record and redis.call("GET", record_key(request.record))
  if record then
    leave_lines(request)
    forget(request.owner)
    return { is = "duplicate", record = record }
  end

  local blocker, time = find_blocker(request)
  if not blocker then return grant(request) end
  if blocker.name ~= request.line then
    local moves = request.line and request.moves + 1 or 0
    if moves < MAX_MOVES then leave_lines(request) end
    request.ticket, request.moves, request.line = request.ticket or next_token(), moves, blocker.name
    join_lines(request)
    save(request)
  end
  return { is = "waiting", line = blocker.name, retry_ms = math.max(time - NOW, 0) + 1 }
end

local function notify(owner, answer)
  local session, size = session_of(owner), #(answer.record or "")
  for _, value in ipairs(answer.state or {}) do size = size + #value end
  if size > MAX_NOTICE and session ~= SESSION then answer = { is = "ready" } end
  answer.owner = owner
  notices[session] = notices[session] or {}
  table.insert(notices[session], answer)
end

-- Offers the lock to its line, oldest first, up to a waiter that holds back all who follow.
local function advance(name)
  local passed = 0
  while true do
    local entry = redis.call("ZRANGE", line_key(name), passed, passed)[1]
    if not entry then return end
    local mode, request = string.sub(entry, 1, 1), waiter_at(name, entry)
    if not request then
      redis.call("ZREM", line_key(name), entry)
    else
      local line = request.line
      local answer = passed == 0 and is_uncontended(request, name) and grant(request) or consider(request)
      local waiting = answer.is == "waiting"
      -- A waiter that stays put needs no word, unless it must set a timer for its limit.
      if not waiting or request.line ~= line or mode == LIMIT then notify(request.owner, answer) end
      if request.token and mode == WRITE then return end
      if stands_in(request, name) then
        if mode ~= READ or request.line == name then return end
        passed = passed + 1
      else
        -- It has left by itself; but Redis cannot end a script that writes, so this loop must be sure to.
        redis.call("ZREM", line_key(name), entry)
      end
    end
  end
end

-- Advances every line that the batch may have unblocked, and those that this unblocks in turn.
local function advance_lines()
  while #changed > 0 do
    local names, lines, seen = {}, {}, {}
    while #changed > 0 and #names < 1000 do
      local name = table.remove(changed)
      if not seen[name] then
        seen[name], names[#names + 1], lines[#lines + 1] = true, name, line_key(name)
      end
    end
    if redis.call("EXISTS", unpack(lines)) > 0 then
      for _, name in ipairs(names) do
        if redis.call("EXISTS", writer_key(name)) == 0 then advance(name) end
      end
    end
  end
end
