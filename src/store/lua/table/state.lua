-- Reading state within its bounds, and making a commit's writes whole or not at all.
--
-- Redis undoes nothing when a script fails. So a commit writes only with SET and DEL, which no key's
-- type can fail, once memory is assured (see call.lua) and each write is known to be permitted.

local call, try = redis.call, redis.pcall

local state = {
  -- Past this many bytes a call hands out no more state, as Redis serves nobody else meanwhile.
  room = 8388608,
  -- The most state that one job can have.
  bound = tonumber(ARGV[3]),
}

-- The bytes in keys[first..last]. Raises if one of them is not a string.
function state.size(keys, first, last)
  local size = 0
  for i = first, last do size = size + call("STRLEN", keys[i]) end
  return size
end

-- Only a pattern that covers the whole namespace matches both of these names.
local prefix = import("context").prefix
local may_write_all
local function is_unrestricted()
  if may_write_all == nil then
    may_write_all = redis.acl_check_cmd("DEL", prefix, prefix .. "\0")
      and redis.acl_check_cmd("SET", prefix, "") and redis.acl_check_cmd("SET", prefix .. "\0", "")
  end
  return may_write_all
end

-- `writes` is a flat list with four entries for each write: the key; the value, or false to delete
-- it; its life in ms, or false; and the channel to announce it on, or false. A number in place of
-- the channel makes the write an addition to a key's history.
-- Returns the first key in writes[first..last] that the user may not write.
function state.forbidden(writes, first, last)
  if is_unrestricted() then return nil end
  for i = first, last, 4 do
    local is_allowed
    if writes[i + 1] then
      is_allowed = redis.acl_check_cmd("SET", writes[i], "")
    else
      is_allowed = redis.acl_check_cmd("DEL", writes[i])
    end
    if not is_allowed then return writes[i] end
  end
end

-- Keeps the latest `keep` changes; if that is negative, only of a key that has a history already.
-- It raises nothing, so that the commit's other writes stay whole.
local function add_to_history(key, change, life, keep)
  local context = import("context")
  try(keep > 0 and "LPUSH" or "LPUSHX", key, context.integer(context.now) .. " " .. change)
  try("LTRIM", key, 0, math.abs(keep) - 1)
  if life then try("PEXPIRE", key, life) else try("PERSIST", key) end
end

function state.write(writes, first, last)
  for i = first, last, 4 do
    local key, value, life, channel = writes[i], writes[i + 1], writes[i + 2], writes[i + 3]
    if type(channel) == "number" then
      add_to_history(key, value, life, channel)
      channel = false
    elseif not value then
      call("DEL", key)
    elseif life then
      call("SET", key, value, "PX", life)
    else
      call("SET", key, value)
    end
    -- A watcher reads a value that is too large to announce, and polls for what it does not hear.
    if channel then try("SPUBLISH", channel, not value and "null" or #value <= 65536 and value or "") end
  end
end

return state
