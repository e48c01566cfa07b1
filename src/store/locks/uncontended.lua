-- Serves the usual case for a whole call at once: requests that only write, that meet no other request, and whose
-- values are small. Any other request, and any whose checks make Redis raise an error, is left to
-- operations.lua and commit.lua. Once a commit has made its writes it stands, so an error in changing its places is
-- ignored, as in commit.lua, and the caller is not told of it.
--
-- The caller builds all key names, and sends them in flat lists that one command can take whole.
-- Each operation says how many items of each list are its own. An operation with no locks in the lists is never
-- served here.

local context, state = import("context"), import("state")

local try = redis.pcall

local uncontended = {}

-- Whether all of holders[first..last] name the owner, and have not expired; see locks.lua. `expiries` keeps the times
-- that have been parsed, as the commits of one call have few between them.
local function are_held(holders, first, last, owner, expiries)
  local holder = holders[first]
  local expiry = holder and string.sub(holder, #owner + 1)
  if not expiry or string.find(holder, owner, 1, true) ~= 1 then return false end
  expiries[expiry] = expiries[expiry] or tonumber(string.match(expiry, "^ (%d+)$")) or 0
  if expiries[expiry] <= context.now then return false end
  for at = first + 1, last do
    if holders[at] ~= holder then return false end
  end
  return true
end

-- A task has further labels in its commit's details. Whether a cancel under one of them still stands is for commit.lua to say.
local function is_task_cancelled(details)
  if not (details and details.labels[2]) then return false end
  for _, expires in ipairs(try("ZMSCORE", context.prefix .. "cancelled", unpack(details.labels, 2))) do
    if expires then return true end
  end
  return false
end

-- Adds and removes receipts, if no added one can be of a taken delivery, and none is to be released by the rules of receipts.lua.
function uncontended.update_receipts(added, removed)
  if #added > 0 then redis.call("ZADD", context.prefix .. "receipts", unpack(added)) end
  if #removed > 0 then redis.call("ZREM", context.prefix .. "receipts", unpack(removed)) end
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
  local committed, owners, freed, others, to_write, places, expiries = {}, {}, {}, {}, {}, {}, {}
  local last_lock, last_write, longest_ms = 0, 0, 0
  for i, commit in ipairs(commits) do
    local owner, token, first_lock, first_write = commit[1], commit[2], last_lock + 1, last_write + 1
    last_lock, last_write = last_lock + commit[3], last_write + state.WRITE_LENGTH * commit[4]
    local is_usual = first_lock <= last_lock and cancels[i] == false and not context.meta.loss
      and are_held(holders, first_lock, last_lock, owner, expiries) and not is_task_cancelled(commit[5])

    if is_usual and not state.key_forbidden_by_acl(writes, first_write, last_write)
      and not state.has_taken_delivery(writes, first_write, last_write) then
      local count = #committed
      committed[count + 1], owners[count + 1] = i, owner
      to_write[3 * count + 1], to_write[3 * count + 2], to_write[3 * count + 3] = first_write, last_write, token
      for at = first_lock, last_lock do freed[#freed + 1] = locks[at] end
      if commit[5] and commit[5].places then
        for _, change in ipairs(commit[5].places) do places[#places + 1] = change end
        longest_ms = math.max(longest_ms, context.ms_since(token, 1))
      end
    else
      local operation = commit[5] or { labels = { labels[i] } }
      operation.owner, operation.token = owner, token
      others[#others + 1] = { operation, writes, first_write, last_write }
    end
  end
  if #committed > 0 then
    state.write(writes, to_write)
    if #places > 0 then pcall(import("places").commit, places, longest_ms) end
    try("DEL", unpack(freed))
  end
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

-- Whether none of locks[first..last] is held, by this call's earlier grants (`taken`) or, unless `are_all_free`, in Redis.
local function are_free(locks, first, last, taken, are_all_free)
  for at = first, last do
    if taken[locks[at]] then return false end
  end
  return are_all_free or try("EXISTS", unpack(locks, first, last)) == 0
end

-- Whether the job has committed, by its lineage's receipts or by a record. `uncontended.acquire` lists the items.
local function is_done(acquire, records)
  if acquire[7] and import("receipts").find(acquire[7]) then return true end
  for at = 8, #acquire do
    if records.find(acquire[at]) then return true end
  end
  return false
end

local function is_new(acquire, records)
  local succeeded, is_duplicate = pcall(is_done, acquire, records)
  return succeeded and not is_duplicate
end

-- Completes a request's map. A request that is not granted has no `token`.
local function completed(request, token, expires) return request .. cmsgpack.pack("token", token, "expires", expires) end

-- Grants the new requests that meet no other request.
-- acquires  for each, { owner, its request, lease, its probes, its locks, its keys, its lineage or false },
--           and then the names of its records. The request is a MessagePack map whose length already
--           counts two more entries, `token` and `expires`, which this function appends.
-- probes    keys that must not exist: of readers and of lines
-- keys      the state to read
-- Returns the indexes of those that are granted, their tokens, their state in one list, and the others.
function uncontended.acquire(acquires, probes, locks, keys)
  -- One command takes all the locks, so none may be forbidden to Redis's user.
  local may_grant = not context.closed and not context.meta.loss and state.may_write_all()
  local all_free = #probes == 0 or try("EXISTS", unpack(probes)) == 0
  local are_all_unheld = #locks == 0 or try("EXISTS", unpack(locks)) == 0
  if context.meta.has_listed_state then import("expiries").delete_due(keys) end
  local granted, tokens, requests, values, others, taken, holders = {}, {}, {}, {}, {}, {}, {}
  local last_probe, last_lock, last_key, records = 0, 0, 0, import("records")
  local lease, expires, expires_text
  for i, acquire in ipairs(acquires) do
    local owner, first_probe, first_lock, first_key = acquire[1], last_probe + 1, last_lock + 1, last_key + 1
    last_probe, last_lock, last_key = last_probe + acquire[4], last_lock + acquire[5], last_key + acquire[6]
    if acquire[3] ~= lease then
      lease, expires = acquire[3], context.lease_end(acquire[3])
      expires_text = " " .. context.integer(expires)
    end

    local is_free = first_lock <= last_lock and may_grant and are_free(locks, first_lock, last_lock, taken, are_all_unheld)
      and (all_free or try("EXISTS", unpack(probes, first_probe, last_probe)) == 0) and is_new(acquire, records)
    local values_before = #values
    if is_free and read_small(keys, first_key, last_key, values) then
      local token, holder, count = context.next_token(), owner .. expires_text, #granted
      granted[count + 1], tokens[count + 1] = i, token
      requests[2 * count + 1], requests[2 * count + 2] = owner, completed(acquire[2], token, expires)
      for at = first_lock, last_lock do
        local length = #holders
        taken[locks[at]], holders[length + 1], holders[length + 2] = true, locks[at], holder
      end
    else
      for at = #values, values_before + 1, -1 do values[at] = nil end
      others[#others + 1] = completed(acquire[2], nil, expires)
    end
  end
  if #granted > 0 then
    redis.call("MSET", unpack(holders))
    redis.call("HSET", context.session_key, unpack(requests))
  end
  return granted, tokens, values, others
end

return uncontended
