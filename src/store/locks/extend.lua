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

local NONE = {}

-- Whether a follower's limit lets it join: nobody waits for the limit, and its rate allows a start. `running` is set
-- if the limit caps the jobs that run at once, each of which holds a *share*. Jobs of a group run one at a time, so
-- they need one share between them.
local function fits_limit(request, limit)
  if not limit then return true end
  local has_share = request.limit and request.limit.running and request.limit.name == limit.name
  if limit.running and not has_share then return false end
  return redis.call("EXISTS", locks.line_key(limit.name)) == 0 and not locks.rate_limited_until(limit)
end

local function set_of(names)
  local set = {}
  for _, name in ipairs(names) do set[name] = true end
  return set
end

-- Adds those of `names` that are not in the set `known` to `list`, and returns that.
local function add_unknown(list, names, known)
  for _, name in ipairs(names) do
    if not known[name] then list[#list + 1] = name end
  end
  return list
end

-- Whether nobody holds or wants any of the followers' locks, but for those that the group writes.
local function are_all_uncontended(followers, written)
  local wanted = { writes = {}, reads = {} }
  for _, follower in ipairs(followers) do
    add_unknown(wanted.writes, follower.writes, written)
    add_unknown(wanted.reads, follower.reads, written)
  end
  local succeeded, are_uncontended = pcall(locks.are_uncontended, wanted, NONE)
  return succeeded and are_uncontended
end

-- Gives a follower its locks, and returns its answer, or nil if it cannot join. `group` has the sets of the locks that
-- are `written` and `read`, and the write locks that have been `added` and are yet to be taken.
local function add_follower(request, follower, group)
  local written, read = group.written, group.read
  for _, name in ipairs(follower.writes) do
    -- A job locks its id too. If the group has that lock, the follower is a second copy of one of its jobs.
    if written[name] and locks.is_of_id(name) or not written[name] and read[name] then return nil end
  end
  if requests.may_have_lost_state(follower) then return nil end
  local record = requests.find_record(follower)
  if record then return { record = record } end

  -- A key that the group only reads is asked for again, as a writer may wait for it by now.
  local writes, reads = add_unknown({}, follower.writes, written), add_unknown({}, follower.reads, written)
  -- A follower passes no lock's waiters.
  local is_free = group.is_uncontended or locks.are_uncontended({ writes = writes, reads = reads }, NONE)
  if not (is_free and fits_limit(request, follower.limit)) then return nil end
  local keys = requests.state_keys(follower)
  local size = state.size(keys, 1, #keys)
  if size > state.bytes_left then return nil end
  state.bytes_left = state.bytes_left - size

  -- Write locks are taken for all followers at once, unless Redis might refuse one of them.
  if #reads > 0 or not state.may_write_all() then
    locks.hold({ owner = request.owner, expires = request.expires, writes = writes, reads = reads })
  else
    add_unknown(group.added, writes, NONE)
  end
  for _, name in ipairs(reads) do
    if not read[name] then table.insert(request.reads, name) end
    read[name] = true
  end
  for _, name in ipairs(writes) do written[name], request.writes[#request.writes + 1] = true, name end
  locks.spend_rate(follower.limit)
  return { token = context.next_token(), state = #keys > 0 and requests.read_state(keys) or nil }
end

return function(operation)
  local request, followers = requests.load(operation.owner), {}
  if request and request.token and not context.closed then
    local written = set_of(request.writes)
    local group = {
      written = written, read = set_of(request.reads), added = {},
      is_uncontended = are_all_uncontended(operation.followers, written),
    }
    for i, follower in ipairs(operation.followers) do
      -- A follower that Redis refuses meets the same error when it asks for itself.
      local succeeded, answer = pcall(add_follower, request, follower, group)
      if not (succeeded and answer) then break end
      followers[i] = answer
    end
    locks.hold({ owner = request.owner, expires = request.expires, writes = group.added, reads = NONE })
    requests.save(request)
  end
  return { is = "extended", followers = followers }
end
