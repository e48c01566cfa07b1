-- Carries out any commit. Under a live lease it makes all of its writes and releases its locks, and otherwise it
-- makes none of them. It is safe to repeat. The operation has these fields:
--
--   owner, token  the grant
--   labels        the names under which its jobs may have been cancelled
--   is_group      the request has been extended
--   versions      for an optimistic job, those of its grant
--   places        what it does to the places that its jobs have in ordered queues
--   except        a job of the group that still runs, as { token, label, writes, reads, limit }. Its
--                 locks stay, whatever the answer, and the request takes its token.
--
-- The first write is the commit's proof, from which a repeat learns the earlier answer. It is a job's receipt, or else
-- a key for that purpose alone, whose value is the token and the answer. A commit with no writes only gives locks back.
-- Answers "committed"; or, with none of its writes made, "lost", "conflict", "cancelled", "taken" (a redelivery
-- has replaced a job's delivery) or "refused".
--
-- `writes[first..last]` is this commit's part of a flat list with five items for each write: its kind, key, value,
-- time to live and a detail that depends on the kind, such as a record's name (state.lua lists them). A receipt is a
-- member of a sorted set, so it is looked up by the write's value and not by its key.
-- A "refused" commit has a key that Redis's user may not write.

local context, state = import("context"), import("state")
local locks, requests = import("locks"), import("requests")

-- A commit that is repeated within this time of the last try is sure to get the same answer.
local PROOF_MS = 60000

-- Answers a commit whose request is gone, from the proof of an earlier try. With no proof, the lease was lost.
local function earlier_answer(proof, stamp, writes, first)
  if writes[first] == state.RECEIPT and import("receipts").exists(writes[first + 2]) then return "committed" end
  return string.match(redis.call("GETEX", proof, "PX", PROOF_MS) or "", "^" .. stamp .. "(.+)") or "lost"
end

local function is_cancelled(labels)
  if #labels == 0 then return false end
  for _, expires in ipairs(redis.call("ZMSCORE", context.prefix .. "cancelled", unpack(labels))) do
    if expires and tonumber(expires) > context.now then return true end
  end
  return false
end

-- An optimistic job may commit if its keys have the values that it read, and nobody holds them
-- against it. The first `request.optimistic` of its keys are the ones that it writes.
local function has_conflict(request, versions)
  local keys = requests.state_keys(request)
  -- State that is larger than a job may have cannot be what the job read.
  if state.size(keys, 1, #keys) > state.bound then return true end
  for i, value in ipairs(requests.read_state(keys)) do
    local mode = i <= request.optimistic and locks.WRITE or locks.READ
    if redis.sha1hex(value) ~= versions[i] or locks.held_until("lock:" .. request.state[i], mode) then return true end
  end
  return false
end

-- Splits the names into those that are among `wanted` and the rest.
local function split(names, wanted)
  local kept, rest = {}, {}
  for _, name in ipairs(names) do table.insert(wanted[name] and kept or rest, name) end
  return kept, rest
end

-- `own` has the keys of the request's write locks.
local function release(request, own, except)
  if not except then
    requests.forget(request.owner)
    return locks.release_all(request, own)
  end
  local wanted, freed = {}, { owner = request.owner }
  for _, name in ipairs(except.writes) do wanted[name] = true end
  for _, name in ipairs(except.reads) do wanted[name] = true end
  request.writes, freed.writes = split(request.writes, wanted)
  request.reads, freed.reads = split(request.reads, wanted)
  if not except.limit then freed.limit, request.limit = request.limit, nil end
  request.token, request.label = except.token, except.label
  requests.save(request)
  locks.release_all(freed)
end

return function(operation, writes, first, last)
  local stamp, proof = context.integer(operation.token) .. " ", context.prefix .. "proof:" .. operation.owner
  local request = requests.load(operation.owner)
  local own = request and request.token == operation.token and locks.is_holding(request)
  if not own then
    return { is = first <= last and earlier_answer(proof, stamp, writes, first) or "lost" }
  end

  local forbidden = state.key_forbidden_by_acl(writes, first, last)
  -- A failover may have undone an extension and the state that it read, and kept the first grant. An epoch is
  -- numbered by when it began, so a lower token is from before the failover.
  local may_lack_locks = operation.is_group and request.token < tonumber(context.meta.epoch)
  local refusal = (may_lack_locks or requests.may_have_lost_state(request)) and "lost"
    or is_cancelled(operation.labels) and "cancelled"
    or state.has_taken_delivery(writes, first, last) and "taken"
    or request.optimistic and has_conflict(request, operation.versions) and "conflict"
    or forbidden and "refused"
  if refusal then
    redis.pcall("SET", proof, stamp .. refusal, "PX", PROOF_MS)
  else
    state.write(writes, { first, last, operation.token })
    if operation.places then pcall(import("places").commit, operation.places, context.ms_since(operation.token, #operation.places)) end
  end
  -- The answer is final now. Locks that cannot be released will expire.
  pcall(release, request, own, operation.except)
  return { is = refusal or "committed", error = forbidden and "NOPERM the user may not write the key " .. forbidden }
end
