-- Reads state within its bounds, and makes a commit's writes whole or not at all.
--
-- Redis undoes nothing when a script fails. So a commit writes state only with MSET and DEL, which no
-- key's type can fail, once memory is assured (see call.lua) and each write is known to be permitted.
-- The receipts are written first, as only they may still raise. A commit's *proof*, by which a repeat of it finds that
-- it has been made, is a RECEIPT if the commit has one, and otherwise a PROOF.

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
--   CHECKPOINT  removes a checkpoint; the detail is its field
local STATE, RECORD, RECEIPT, OUTPUTS, HISTORY, PROOF, CHECKPOINT = 1, 2, 3, 4, 5, 6, 7
state.WRITE_LENGTH, state.RECEIPT = 5, RECEIPT

-- Whether the Redis user's ACL lets it write every key of the namespace. Only a key pattern that covers the whole
-- namespace matches both the bare prefix and the prefix with a NUL.
local prefix = context.prefix
local may_write_all
function state.may_write_all()
  if may_write_all == nil then
    may_write_all = redis.acl_check_cmd("DEL", prefix, prefix .. "\0")
      and redis.acl_check_cmd("MSET", prefix, "", prefix .. "\0", "") and redis.acl_check_cmd("SET", prefix, "")
  end
  return may_write_all
end

-- Returns the first key in writes[first..last] that the Redis user may not write.
function state.key_forbidden_by_acl(writes, first, last)
  if state.may_write_all() then return nil end
  for i = first, last, 5 do
    local is_allowed
    if writes[i + 2] then
      is_allowed = redis.acl_check_cmd(writes[i] == PROOF and "SET" or "MSET", writes[i + 1], "")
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

-- Makes the writes that are proofs, and then sets the keys' values, each with one command for all the commits.
local function write_proofs_and_values(writes, commits)
  local receipts, receipt_count, values, value_count, proofs = {}, 0, {}, 0, {}
  for at = 1, #commits, 3 do
    for i = commits[at], commits[at + 1], 5 do
      local kind, value = writes[i], writes[i + 2]
      if kind == RECEIPT then
        receipts[receipt_count + 1], receipts[receipt_count + 2], receipt_count = "0", value, receipt_count + 2
      elseif kind == STATE and value then
        values[value_count + 1], values[value_count + 2], value_count = writes[i + 1], value, value_count + 2
      elseif kind == PROOF then
        proofs[#proofs + 1] = i
      end
    end
  end
  context.call_with_pairs("ZADD", prefix .. "receipts", receipts)
  for _, i in ipairs(proofs) do call("SET", writes[i + 1], writes[i + 2], "PX", writes[i + 3]) end
  context.call_with_pairs("MSET", nil, values)
  -- Only a namespace that has held state makes its jobs wait after a loss of data.
  if value_count > 0 and not meta.has_state then context.set("has_state", "1") end
end

-- Makes the writes of one or more commits, which have no key's state in common. `commits` is a flat list with three
-- items for each: where its writes begin and end in `writes`, and its token.
function state.write(writes, commits)
  write_proofs_and_values(writes, commits)
  local records, record_count, first_expiry, has_data = import("records"), 0, math.huge, false
  for at = 1, #commits, 3 do
    for i = commits[at], commits[at + 1], 5 do
      local kind, key, value, life, detail = writes[i], writes[i + 1], writes[i + 2], writes[i + 3], writes[i + 4]
      if kind == STATE then
        if not value then call("DEL", key) end
        set_expiry(key, value and life)
        -- A subscriber (watch.rs) reads a value that is too large to announce, and polls for announcements that it misses.
        try("SPUBLISH", detail, not value and "null" or #value <= 65536 and value or "")
      elseif kind == RECORD then
        local expires = context.now + life
        pcall(records.put, detail, commits[at + 2], expires, value)
        record_count, first_expiry = record_count + 1, expires < first_expiry and expires or first_expiry
      elseif kind == OUTPUTS then
        try("HSET", key, detail, value)
      elseif kind == HISTORY then
        add_to_history(key, value, life, detail)
      elseif kind == CHECKPOINT then
        pcall(import("checkpoints").remove, key, detail)
      end
      has_data = has_data or kind == STATE or kind == RECORD or kind == RECEIPT
    end
  end
  if record_count > 0 then records.note_written(record_count, first_expiry) end
  -- The mark shows a later loss of data. A commit that writes only a PROOF has no data to lose.
  if has_data then context.mark_call_as_last_commit() end
end

return state
