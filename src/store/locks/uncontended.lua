-- Serves the usual case for a whole call at once: requests that only write, that meet no other request, and whose
-- values are small. Any other request, and any whose checks or locking make Redis raise an error, is left to
-- operations.lua and commit.lua. Once a commit has made its writes it stands, so an error in changing its places is
-- ignored, as in commit.lua, and the caller is not told of it.
--
-- The caller builds all key names, and sends them in flat lists that one command can take whole.
-- Each operation says how many items of each list are its own. An operation with no locks in the lists is never
-- served here.

local context, state = import("context"), import("state")

local try = redis.pcall

local uncontended = {}

-- Whether all of locks[first..last] are the owner's, and have not expired; see locks.lua.
local function are_held(holders, first, last, owner)
  local holder, expires = string.match(holders[first] or "", "^(%S+) (%d+)$")
  if holder ~= owner or tonumber(expires) <= context.now then return false end
  for at = first + 1, last do
    if holders[at] ~= holders[first] then return false end
  end
  return true
end

-- Carries out the commits that need no special care.
-- commits   for each, { owner, token, its locks, its writes, details }. The details are optional. They are the
--           operation that commit.lua takes, and their `places` say what becomes of places in ordered queues.
-- locks     the keys that their owners must still hold
-- labels    for each commit, the name under which its first job may have been cancelled. A group's commit lists no
--           locks, and so goes to commit.lua, with the labels of its jobs in its details.
-- Returns the indexes of those that are committed and their owners, and the others with their writes.
function uncontended.commit(commits, locks, labels, writes)
  local holders = #locks > 0 and try("MGET", unpack(locks))
  local cancels = try("ZMSCORE", context.prefix .. "cancelled", unpack(labels))
  local committed, owners, freed, others = {}, {}, {}, {}
  local last_lock, last_write = 0, 0
  for i, commit in ipairs(commits) do
    local owner, first_lock, first_write = commit[1], last_lock + 1, last_write + 1
    last_lock, last_write = last_lock + commit[3], last_write + state.WRITE_LENGTH * commit[4]
    local is_usual = first_lock <= last_lock and cancels[i] == false and not context.meta.loss
      and are_held(holders, first_lock, last_lock, owner)

    if is_usual and not state.key_forbidden_by_acl(writes, first_write, last_write)
      and not state.has_taken_delivery(writes, first_write, last_write) then
      state.write(writes, first_write, last_write, commit[2])
      if commit[5] then pcall(import("places").commit, commit[5].places, commit[2]) end
      for at = first_lock, last_lock do freed[#freed + 1] = locks[at] end
      committed[#committed + 1], owners[#owners + 1] = i, owner
    else
      local operation = commit[5] or { labels = { labels[i] } }
      operation.owner, operation.token = owner, commit[2]
      others[#others + 1] = { operation, writes, first_write, last_write }
    end
  end
  if #freed > 0 then try("DEL", unpack(freed)) end
  return committed, owners, others
end

-- Adds the values of keys[first..last] to `values`, unless one has 16 KiB or more or is of the wrong type, or
-- the call has used up `state.bytes_left`, the state that it may still hand out. A key with no value gives false.
local function read_small(keys, first, last, values)
  local count = #values
  for at = first, last do
    local value = try("GETRANGE", keys[at], "0", "16383")
    if type(value) ~= "string" or #value > 16383 then return false end
    state.bytes_left, values[count + 1 + at - first] = state.bytes_left - #value, value ~= "" and value
  end
  return state.bytes_left > 0
end

-- Takes locks[first..last], all or none.
local function take(locks, first, last, holder)
  for at = first, last do
    local taken = try("SET", locks[at], holder, "NX")
    if not (taken and taken.ok) then
      if at > first then try("DEL", unpack(locks, first, at - 1)) end
      return false
    end
  end
  return true
end

-- Whether the job has committed, by its lineage's receipts or by a record. `uncontended.acquire` lists the items.
local function is_done(acquire)
  if acquire[7] and import("receipts").find(acquire[7]) then return true end
  for at = 8, #acquire do
    if import("records").find(acquire[at]) then return true end
  end
  return false
end

local function is_new(acquire)
  local succeeded, is_duplicate = pcall(is_done, acquire)
  return succeeded and not is_duplicate
end

-- Grants the new requests that meet no other request.
-- acquires  for each, { owner, its request, lease, its probes, its locks, its keys, its lineage or false },
--           and then the names of its records. The request is a MessagePack map whose length already
--           counts two more entries, `token` and `expires`, which this function appends.
-- probes    keys that must not exist: of readers and of lines
-- keys      the state to read
-- Returns the indexes of those that are granted, their tokens, their state in one list, and the others.
function uncontended.acquire(acquires, probes, locks, keys)
  local all_free = #probes == 0 or try("EXISTS", unpack(probes)) == 0
  if context.meta.has_listed_state then import("expiries").delete_due(keys) end
  local granted, tokens, requests, values, others = {}, {}, {}, {}, {}
  local last_probe, last_lock, last_key = 0, 0, 0
  local lease, expires, expires_text
  for i, acquire in ipairs(acquires) do
    local owner, first_probe, first_lock, first_key = acquire[1], last_probe + 1, last_lock + 1, last_key + 1
    last_probe, last_lock, last_key = last_probe + acquire[4], last_lock + acquire[5], last_key + acquire[6]
    if acquire[3] ~= lease then
      lease, expires = acquire[3], context.lease_end(acquire[3])
      expires_text = " " .. context.integer(expires)
    end

    local is_free = first_lock <= last_lock and not context.closed and not context.meta.loss
      and (all_free or try("EXISTS", unpack(probes, first_probe, last_probe)) == 0) and is_new(acquire)
    local values_before = #values
    if is_free and read_small(keys, first_key, last_key, values) and take(locks, first_lock, last_lock, owner .. expires_text) then
      local token = context.next_token()
      granted[#granted + 1], tokens[#tokens + 1] = i, token
      requests[#requests + 1] = owner
      requests[#requests + 1] = acquire[2] .. cmsgpack.pack("token", token, "expires", expires)
    else
      for at = #values, values_before + 1, -1 do values[at] = nil end
      others[#others + 1] = acquire[2] .. cmsgpack.pack("token", nil, "expires", expires)
    end
  end
  if #requests > 0 then redis.call("HSET", context.session_key, unpack(requests)) end
  return granted, tokens, values, others
end

return uncontended
