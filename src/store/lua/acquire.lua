-- Nobody holds or waits for anything that the request needs, and it is no duplicate: one look.
local function is_uncontended(request)
  if request.limit then return false end
  local keys = { request.record and record_key(request.record) }
  for _, name in ipairs(request.writes) do
    local count = #keys
    keys[count + 1], keys[count + 2], keys[count + 3] = writer_key(name), readers_key(name), line_key(name)
  end
  for _, name in ipairs(request.reads) do
    local count = #keys
    keys[count + 1], keys[count + 2] = writer_key(name), line_key(name)
  end
  return #keys == 0 or redis.call("EXISTS", unpack(keys)) == 0
end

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
