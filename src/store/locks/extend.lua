-- Adds followers to a granted request, which makes it a group. This operation must not be repeated. It has these
-- fields:
--
--   owner, followers (each with the fields of a request that name locks, state and records)
--
-- A follower never waits: it gets its locks only if the group has them, or nobody holds or wants them.
-- Answers "extended" with `followers`, up to the first that cannot have its locks: for each its
-- `record`, or its `token` and `state`.

local context, state = import("context"), import("state")
local locks, requests = import("locks"), import("requests")

-- Whether a follower's limit lets it join: nobody waits for the limit, and its rate allows a start. `running` is set
-- if the limit caps the jobs that run at once, each of which holds a *share*. Jobs of a group run one at a time, so
-- they need one share between them.
local function fits_limit(request, limit)
  if not limit then return true end
  local has_share = request.limit and request.limit.running and request.limit.name == limit.name
  if limit.running and not has_share then return false end
  return redis.call("EXISTS", locks.line_key(limit.name)) == 0 and not locks.rate_limited_until(limit)
end

-- Gives a follower its locks, and returns its answer, or nil if it cannot join. `written` and `read` are the sets
-- of the group's locks.
local function add_follower(request, follower, written, read)
  -- A job locks its id too. If the group has that lock, the follower is a second copy of one of its jobs.
  for _, name in ipairs(follower.writes) do
    if written[name] and string.sub(name, 1, #"id:") == "id:" then return nil end
  end
  if requests.may_have_lost_state(follower) then return nil end
  local record = requests.find_record(follower)
  if record then return { record = record } end

  local added = { owner = request.owner, expires = request.expires, writes = {}, reads = {} }
  for _, name in ipairs(follower.writes) do
    if not written[name] then table.insert(added.writes, name) end
  end
  -- A key that the group only reads is asked for again, as a writer may wait for it by now.
  for _, name in ipairs(follower.reads) do
    if not written[name] then table.insert(added.reads, name) end
  end
  -- A follower passes no lock's waiters.
  if not (locks.are_uncontended(added, {}) and fits_limit(request, follower.limit)) then return nil end
  local keys = requests.state_keys(follower)
  local size = state.size(keys, 1, #keys)
  if size > state.bytes_left then return nil end
  state.bytes_left = state.bytes_left - size

  for _, name in ipairs(added.writes) do
    written[name] = true
    table.insert(request.writes, name)
  end
  for _, name in ipairs(added.reads) do
    if not read[name] then table.insert(request.reads, name) end
    read[name] = true
  end
  locks.hold(added)
  locks.spend_rate(follower.limit)
  return { token = context.next_token(), state = requests.read_state(keys) }
end

local function set_of(names)
  local set = {}
  for _, name in ipairs(names) do set[name] = true end
  return set
end

return function(operation)
  local request, followers = requests.load(operation.owner), {}
  if request and request.token and not context.closed then
    local written, read = set_of(request.writes), set_of(request.reads)
    for i, follower in ipairs(operation.followers) do
      -- A follower that Redis refuses meets the same error when it asks for itself.
      local succeeded, answer = pcall(add_follower, request, follower, written, read)
      if not (succeeded and answer) then break end
      followers[i] = answer
    end
    requests.save(request)
  end
  return { is = "extended", followers = followers }
end
