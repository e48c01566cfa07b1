-- A commit that is repeated within this time of the last try is sure to get the same answer.
local RECEIPT_MS = 60000
-- A larger value is announced as "", and a watcher then reads it.
local MAX_ANNOUNCED = 65536

local function receipt_key(owner) return PREFIX .. "receipt:" .. owner end

-- A record begins with the token that committed it, so one that lives long enough is the receipt.
local function record_is_receipt(operation) return #operation.records > 0 and operation.remember >= RECEIPT_MS end

local function with_receipt(operation, stamp, answer)
  redis.call("SET", receipt_key(operation.owner), stamp .. answer, "PX", RECEIPT_MS)
  return { is = answer }
end

local function earlier_answer(operation, stamp)
  if record_is_receipt(operation) and redis.call("GETRANGE", record_key(operation.records[1]), 0, #stamp - 1) == stamp then
    return "committed"
  end
  local receipt = redis.call("GETEX", receipt_key(operation.owner), "PX", RECEIPT_MS) or ""
  return string.match(receipt, "^" .. stamp .. "(.+)") or "lost"
end

-- An optimistic job may commit if its keys have the values that it read, and nobody holds them
-- against it. The first `request.optimistic` of its keys are the ones that it writes.
local function has_conflict(request, versions)
  for i, value in ipairs(read_state(request.state)) do
    local mode = i <= request.optimistic and WRITE or READ
    if redis.sha1hex(value) ~= versions[i] or held_until("lock:" .. request.state[i], mode) then return true end
  end
  return false
end

local any_cancelled
local function is_cancelled(request)
  if any_cancelled == nil then any_cancelled = redis.call("EXISTS", PREFIX .. "cancelled") == 1 end
  return any_cancelled and (tonumber(redis.call("ZSCORE", PREFIX .. "cancelled", request.label)) or 0) > NOW
end

local function write_state(key, value, expiry)
  if value == "null" then
    redis.call("DEL", state_key(key))
  elseif expiry then
    redis.call("SET", state_key(key), value, "PX", integer(expiry))
  else
    redis.call("SET", state_key(key), value)
  end
  redis.call("SPUBLISH", PREFIX .. "changed:" .. key, #value <= MAX_ANNOUNCED and value or "")
end

-- Under a live lease: writes state, records the job as done, and releases; safe to repeat.
--   owner, token, keys and values (JSON; null deletes), expiry (ms, optional), versions (if
--   optimistic), records (names), outputs (JSON, or ""), remember (ms)
-- Answers "committed"; or, with nothing written, "lost", "conflict" or "cancelled".
local function commit(operation)
  local stamp = integer(operation.token) .. " "
  local request = load(operation.owner)
  if not request or request.token ~= operation.token or not is_holding(request) then
    return { is = earlier_answer(operation, stamp) }
  end

  let_go(request)
  if is_cancelled(request) then return with_receipt(operation, stamp, "cancelled") end
  if request.optimistic and has_conflict(request, operation.versions) then
    return with_receipt(operation, stamp, "conflict")
  end

  for i, key in ipairs(operation.keys) do write_state(key, operation.values[i], operation.expiry) end
  for _, record in ipairs(operation.records) do
    redis.call("SET", record_key(record), stamp .. operation.outputs, "PX", integer(operation.remember))
  end
  return record_is_receipt(operation) and { is = "committed" } or with_receipt(operation, stamp, "committed")
end
