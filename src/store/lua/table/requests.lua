-- Where requests are kept: each is a map in its session's hash, under its owner ("<session>.<rest>").
-- An owner asks once, so it is granted at most once. Replicas of every version read these maps.
--
--   from the caller  owner, lease (ms), label, writes and reads (names of locks), limit, state (keys to
--                    read), optimistic, record and former (the job is a duplicate if one of these
--                    records exists)
--   kept here        expires (ms); while it waits since, ticket, moves and line; once granted token

local context = import("context")

local requests = {}

function requests.session_of(owner) return string.match(owner, "^[^.]*") end

local function session_key(owner) return context.prefix .. "session:" .. requests.session_of(owner) end

function requests.save(request) redis.call("HSET", session_key(request.owner), request.owner, cmsgpack.pack(request)) end

function requests.forget(owner) redis.call("HDEL", session_key(owner), owner) end

-- The owner's request, if it is live. Expiry is final: nothing brings an expired request back.
function requests.load(owner)
  local packed = redis.call("HGET", session_key(owner), owner)
  if not packed then return nil end
  local request = cmsgpack.unpack(packed)
  if request.expires > context.now then return request end
  requests.forget(owner)
end

-- Nothing loads a request that was abandoned, or whose release was lost, and a busy session's hash
-- never expires. So the session looks at a few of its requests now and then.
function requests.sweep()
  for _, owner in ipairs(redis.call("HRANDFIELD", context.session_key, 32)) do requests.load(owner) end
end

-- What is remembered of the job, if it is done. A former record begins with its index and a colon.
function requests.earlier_record(request)
  local record = request.record and redis.call("GET", context.prefix .. "done:" .. request.record)
  if record then return record end
  for i, name in ipairs(request.former or {}) do
    record = redis.call("GET", context.prefix .. "done:" .. name)
    if record then return (i - 1) .. ":" .. record end
  end
  return record
end

function requests.state_keys(request)
  local keys = {}
  for i, key in ipairs(request.state) do keys[i] = context.prefix .. "state:" .. key end
  return keys
end

-- The values of state keys, with JSON's null for those that are not set.
function requests.read_state(keys)
  local values = #keys > 0 and redis.call("MGET", unpack(keys)) or {}
  for i = 1, #keys do values[i] = values[i] or "null" end
  return values
end

return requests
