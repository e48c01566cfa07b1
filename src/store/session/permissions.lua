-- Lists what Redis's user may not do, of all that leasehold needs.
--
-- KEYS[1]  the namespace's meta hash, whose name is the namespace's prefix and then "meta"
-- ARGV     the upper-case words of our scripts; those that Redis does not know as commands are passed over
-- Returns  the commands that it may not run on the namespace's keys, and the kinds of key and of
--          channel that it may not use

local prefix = string.sub(KEYS[1], 1, -#"meta" - 1)
local key = KEYS[1]

-- The check raises an error unless it is given a number of arguments that the command takes. So this tries
-- from none up to five, and takes a word that fails with all of them for no command.
local function is_forbidden(word)
  local arguments = { word }
  for count = 1, 6 do
    local is_command, is_allowed = pcall(redis.acl_check_cmd, unpack(arguments))
    if is_command then return not is_allowed end
    arguments[count + 1] = key
  end
  return false
end

local commands, keys, channels = {}, {}, {}
for _, word in ipairs(ARGV) do
  -- SPUBLISH takes a channel and no key, so it is checked below.
  if word ~= "SPUBLISH" and is_forbidden(word) then table.insert(commands, word) end
end
-- The check of a key uses SET and GET, so a forbidden command could make every key look forbidden.
if #commands == 0 then
  -- The keys that hold state are not checked. A user may be allowed only some of them, and then only the jobs that
  -- need the others fail.
  local kinds = { "session:", "sessions", "records:", "receipts", "outputs", "taken", "proof:", "id:", "cancelled", "expiries", "epochs", "witnesses" }
  for _, kind in ipairs(kinds) do
    local name = prefix .. kind
    if not (redis.acl_check_cmd("SET", name, "") and redis.acl_check_cmd("GET", name)) then table.insert(keys, name) end
  end
end
for _, kind in ipairs({ "notices:", "changed:" }) do
  if not redis.acl_check_cmd("SPUBLISH", prefix .. kind, "") then table.insert(channels, prefix .. kind) end
end
return { commands, keys, channels }
