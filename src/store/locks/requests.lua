-- Stores lock requests. Each is a map in its session's hash, under its owner, which has the form "<session>.<rest>".
-- An owner asks once, so it is granted at most once. A request has these fields:
--
--   from the caller  those of `PackedRequest` in Rust
--   kept here        expires (ms); while it waits: since, ticket, moves and line (see lines.lua); once granted: token

local context, records = import("context"), import("records")

local requests, NONE = {}, {}

function requests.session_of(owner) return string.match(owner, "^[^.]*") end

local function session_key(owner) return context.prefix .. "session:" .. requests.session_of(owner) end

function requests.save(request) redis.call("HSET", session_key(request.owner), request.owner, cmsgpack.pack(request)) end

function requests.forget(owner) redis.call("HDEL", session_key(owner), owner) end

function requests.load_even_expired(owner)
  local packed = redis.call("HGET", session_key(owner), owner)
  return packed and context.unpack_keys(packed) or nil
end

-- The owner's request, if it is live. Expiry is final: nothing brings an expired request back.
function requests.load(owner)
  local request = requests.load_even_expired(owner)
  return request and request.expires > context.now and request or nil
end

-- Whether the request's job must wait, as Redis has lost data and its keys may have had state.
function requests.may_have_lost_state(request)
  return context.meta.loss and #request.state > 0 and not request.ignores_loss
end

-- Returns the job's record, if the job is done. A record from `former` begins with its index and a colon.
function requests.find_record(request)
  local text = request.lineage and import("receipts").find(request.lineage)
  if text then return text end
  local record = request.record and records.find(request.record)
  if record then return records.text(record) end
  for i, name in ipairs(request.former or NONE) do
    record = records.find(name)
    if record then return (i - 1) .. ":" .. records.text(record) end
  end
  if not request.copy_record then return false end
  -- `since` is when a replayed letter died, and otherwise 0. An older record is that of an earlier, equal letter.
  local name, since, format_1_name = unpack(request.copy_record)
  record = records.find(name)
  if record and record.token >= since then return records.text(record) end
  -- A record of format 1 counts only if it is older than the migration.
  record = format_1_name and records.find(format_1_name)
  return record and record.token < context.number("migrated_at") and records.text(record)
end

-- Returns the Redis keys of the request's state, after deleting those that have expired.
function requests.state_keys(request)
  local keys = {}
  for i, key in ipairs(request.state) do keys[i] = context.prefix .. "state:" .. key end
  if context.meta.has_listed_state then import("expiries").delete_due(keys) end
  return keys
end

-- The values of state keys, with JSON's null for those that are not set.
function requests.read_state(keys)
  local values = #keys > 0 and redis.call("MGET", unpack(keys)) or {}
  for i = 1, #keys do values[i] = values[i] or "null" end
  return values
end

return requests
