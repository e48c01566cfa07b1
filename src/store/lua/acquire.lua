-- Enters a request (see requests.lua); safe to repeat while the request lives.
-- Answers "granted" (token, state, and versions if optimistic), "duplicate" (record),
-- "waiting" (line, retry_ms), "ready" (granted; ask again for the state), or "full" while Redis
-- is out of memory.
local function acquire(request)
  if load(request.owner) then return renew({ owner = request.owner, waiting = true }) end
  if full then return { is = "full" } end
  request.op, request.since = nil, NOW
  extend(request)
  if is_uncontended(request) then return grant(request) end
  return consider(request)
end
