-- Reads state within its bounds, and makes a commit's writes whole or not at all.
--
-- Redis undoes nothing when a script fails. So a commit writes state only with SET and DEL, which no
-- key's type can fail, once memory is assured (see call.lua) and each write is known to be permitted.
-- Its first write may still raise, and no later one does. That write is the *proof*, by which a repeat of the commit
-- finds that it has been made. It is a RECEIPT if the commit has one, and otherwise a PROOF.

local context = import("context")
local call, try, meta = redis.call, redis.pcall, context.meta

local state = {
  -- The call hands out no more than this many further bytes of state, as Redis serves nobody else meanwhile.
  bytes_left = 4194304,
  -- The most state that one job can have.
  bound = tonumber(ARGV[3]),
}

-- Returns the number of bytes in keys[first..last]. Raises an error if one of them is not a string.
function state.size(keys, first, last)
  local size = 0
  for i = first, last do size = size + call("STRLEN", keys[i]) end
  return size
end

-- `writes` is a flat list with five items for each write: its kind, its key, its value, its life in
-- ms, and a detail. What a write does not have is false. The kinds are those of `WriteKind` in Rust:
--   STATE    no value deletes the key; the detail is the channel to announce it on
--   RECORD   the detail is the record's name
--   RECEIPT  the value is a member of the sorted set; for a job's own receipt, the detail names its delivery
--   OUTPUTS  the detail is the lineage
--   HISTORY  the detail is how many changes to keep; if it is negative, only where there is a history
--   PROOF    a key that answers a repeat of the commit, where no receipt does
local STATE, RECORD, RECEIPT, OUTPUTS, HISTORY, PROOF = 1, 2, 3, 4, 5, 6
state.WRITE_LENGTH, state.RECEIPT = 5, RECEIPT

-- Whether the Redis user's ACL lets it write every key of the namespace. Only a key pattern that covers the whole
-- namespace matches both the bare prefix and the prefix with a NUL.
local prefix = context.prefix
local may_write_all
local function is_unrestricted()
  if may_write_all == nil then
    may_write_all = redis.acl_check_cmd("DEL", prefix, prefix .. "\0")
      and redis.acl_check_cmd("SET", prefix, "") and redis.acl_check_cmd("SET", prefix .. "\0", "")
  end
  return may_write_all
end

-- Returns the first key in writes[first..last] that the Redis user may not write.
function state.key_forbidden_by_acl(writes, first, last)
  if is_unrestricted() then return nil end
  for i = first, last, 5 do
    local is_allowed
    if writes[i + 2] then
      is_allowed = redis.acl_check_cmd("SET", writes[i + 1], "")
    else
      is_allowed = redis.acl_check_cmd("DEL", writes[i + 1])
    end
    if not is_allowed then return writes[i + 1] end
  end
end

local is_any_taken

-- Whether a redelivery has taken over from one of the commit's jobs, which must then have no effect. The
-- namespace's `meta.taken_until` is set only while some delivery is marked as taken, so most commits check nothing.
function state.has_taken_delivery(writes, first, last)
  if is_any_taken == nil then is_any_taken = meta.taken_until and import("receipts").is_any_taken() end
  for i = first, is_any_taken and last or 0, 5 do
    if writes[i] == RECEIPT and writes[i + 4] and import("receipts").is_taken(writes[i + 4]) then return true end
  end
  return false
end

-- `meta.has_listed_state` says that some state expires by the list of expiries.lua, and not by a TTL. A write with
-- no life must then take its key off that list.
local function set_expiry(key, life)
  if life or meta.has_listed_state then pcall(import("expiries").set_for_state, key, life and context.now + life) end
end

local function add_to_history(key, change, life, keep)
  try(keep > 0 and "LPUSH" or "LPUSHX", key, context.integer(context.now) .. " " .. change)
  try("LTRIM", key, 0, math.abs(keep) - 1)
  try("PERSIST", key)
  set_expiry(key, life)
end

local function write_state(key, value, life, channel)
  if value then call("SET", key, value) else call("DEL", key) end
  set_expiry(key, value and life)
  -- Only a namespace that has held state makes its jobs wait after a loss of data.
  if value and not meta.has_state then context.set("has_state", "1") end
  -- A subscriber (watch.rs) reads a value that is too large to announce, and polls for announcements that it misses.
  try("SPUBLISH", channel, not value and "null" or #value <= 65536 and value or "")
end

local is_call_marked = false

function state.write(writes, first, last, token)
  for i = first, last, 5 do
    local kind, key, value, life, detail = writes[i], writes[i + 1], writes[i + 2], writes[i + 3], writes[i + 4]
    if kind == STATE then
      write_state(key, value, life, detail)
    elseif kind == RECORD then
      pcall(import("records").write, detail, token, context.now + life, value)
    elseif kind == RECEIPT then
      call("ZADD", key, "0", value)
    elseif kind == OUTPUTS then
      try("HSET", key, detail, value)
    elseif kind == HISTORY then
      add_to_history(key, value, life, detail)
    elseif kind == PROOF then
      call("SET", key, value, "PX", life)
    end
    -- The mark shows a later loss of data. A commit that writes only a PROOF has no data to lose.
    if not is_call_marked and (kind == STATE or kind == RECORD or kind == RECEIPT) then
      is_call_marked = true
      context.mark_call_as_last_commit()
    end
  end
end

return state
