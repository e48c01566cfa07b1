-- The tests put this file before the script under test. It supplies the time (KEYS[2], in ms), keeps what is
-- published in a list, and notes every key that is named. It also picks the session that upkeep sweeps by that
-- time, where Redis would pick at random and a seed would not always give the same run. All else goes to Redis unchanged.
local real = redis
local redis = setmetatable({}, { __index = real })

for _, how in ipairs({ "call", "pcall" }) do
  redis[how] = function(command, key, ...)
    if command == "TIME" then return { math.floor(KEYS[2] / 1000), KEYS[2] % 1000 * 1000 } end
    if command == "SPUBLISH" then return real.call("RPUSH", KEYS[1] .. ":published", key, ...) end
    if command == "ZRANDMEMBER" then
      local members = real.call("ZRANGE", key, 0, -1)
      return #members > 0 and members[math.floor(KEYS[2] % 1000 / 10) % #members + 1]
    end
    if command == "INFO" then return real.call(command, key, ...) end
    real.call("SADD", KEYS[1] .. ":named", key)
    for at = 2, command == "MSET" and select("#", ...) or 0, 2 do real.call("SADD", KEYS[1] .. ":named", (select(at, ...))) end
    return real[how](command, key, ...)
  end
end

