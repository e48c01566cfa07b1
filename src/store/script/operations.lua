-- The operations that a call can name in `op`, and `acquire`, which call.lua runs for each new request in the call's
-- `acquires` that uncontended.lua has not granted. They serve any request, while uncontended.lua is a shortcut for the
-- usual ones.
--
-- A request has a `token` only once it is granted. In a "waiting" answer, `line` is the lock that blocks the request.

local context = import("context")
local lines, locks, requests = import("lines"), import("locks"), import("requests")

local operations = {}

-- Enters a request, whose fields requests.lua lists. Its owner must be new. `keeps` names the write locks that the
-- caller has just held, and takes again ahead of any waiter.
-- Answers "granted" (token, state, and versions if optimistic), "duplicate" (record), "waiting" (line,
-- retry_ms), "ready" (granted, but the reply has no room for any state; ask again for the token and the state),
-- "partial" (token, and the state of some keys after the first `skipped`; ask again for more), "oversized" (size, the
-- bytes of state in all its keys, which is more than one job may have; the request has ended), "closed" while Redis
-- grants nothing, or "lost" while Redis has lost data that may include the state that is asked for.
function operations.acquire(request)
  local kept = {}
  for _, name in ipairs(request.keeps or {}) do
    kept[name] = true
    -- If the request does not take the lock after all, its waiters must be told that it is free.
    locks.mark_line_changed(name)
  end
  if context.closed then return { is = "closed" } end
  request.keeps, request.since = nil, context.now
  return lines.grant_or_queue(request, kept)
end

-- Saves an operation's checkpoint, if it has one, for a request that holds its locks. Returns the error if Redis
-- refuses that, which must not cost the job its lease.
local function save_checkpoint(request, operation)
  if not operation.checkpoint then return nil end
  local succeeded, failure = pcall(import("checkpoints").save, request, operation.checkpoint)
  return not succeeded and context.error_text(failure) or nil
end

-- Renews the lease of a live request, whether it holds or waits; safe to repeat.
--   owner, waiting (the caller has not seen a grant), partial (the token of its "partial" answers, and
--   how many keys' state they had), checkpoint (one to save under the lease)
-- Answers "held", or "lost". A caller that is waiting gets any answer of `acquire` instead of "held":
-- this is how it learns of a grant whose notice was lost, and how it gets past a dead holder.
function operations.renew(operation)
  local request = requests.load(operation.owner)
  if not request then return { is = "lost" } end
  -- A granted request lacks a lock only if Redis has evicted it or somebody has deleted it.
  if request.token and not locks.is_holding(request) then
    lines.drop(request)
    return { is = "lost" }
  end

  -- An optimistic request locks no key, so the state that it reads again may be newer than its token.
  if operation.waiting and request.token and request.optimistic then request.token = context.next_token() end
  request.expires = context.lease_end(request.lease)
  requests.save(request)
  if not request.token then
    -- Joining again changes nothing, unless a line has lost the request.
    lines.join(request)
    return lines.grant_or_queue(request, {})
  end
  local skipped = operation.partial and operation.partial[1] == request.token and operation.partial[2] or nil
  locks.hold(request)
  return operation.waiting and lines.granted(request, skipped) or { is = "held", error = save_checkpoint(request, operation) }
end

-- Ends a request, whether it holds or waits; safe to repeat. If its lease is still live, any `checkpoint` is saved
-- first, and any `discard` is then carried out, so that no other run finds the checkpoint in between.
function operations.release(operation)
  local request = requests.load_even_expired(operation.owner)
  if not request then return { is = "released" } end
  local failure
  if (operation.checkpoint or operation.discard) and request.token and request.expires > context.now then
    failure = locks.is_holding(request) and save_checkpoint(request, operation) or nil
    if operation.discard then pcall(import("checkpoints").discard, operation.discard) end
  end
  lines.drop(request)
  return { is = "released", error = failure }
end

function operations.extend(operation) return import("extend")(operation) end

-- Serves what belongs to no lock request: it reads state, records and receipts, imports records, matches redeliveries,
-- accepts a loss of data, and has the witness's verbs.
function operations.data(operation) return import("data")(operation) end

function operations.sequence(operation) return import("sequencing")(operation) end

return operations
