-- Goes through all records, to export them or to delete those that have expired.

local context, records = import("context"), import("records")

-- A name is base64url, so each of these characters has a hash.
local HASHES = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-_"
-- A sweep looks at MIN_SWEPT live records, and two more for each that was written since the last. It stops in any case
-- after about MAX_SWEPT records, expired ones included.
local MIN_SWEPT, MAX_SWEPT = 256, 4000

local scanning = {}

-- Calls `visit` with the name and the contents of about `count` records, expired ones included.
-- A cursor is "" at first. Returns the next cursor, or nil after the last record.
function scanning.scan(cursor, count, visit)
  local index, within = string.match(cursor, "^(%d+) (%d+)$")
  index = tonumber(index) or 1
  local first = string.sub(HASHES, index, index)
  local hash = records.locate(first, 1)
  local page = redis.call("HSCAN", hash, within or "0", "COUNT", count)
  for at = 1, #page[2], 2 do visit(first .. page[2][at], records.decode(page[2][at + 1])) end
  if page[1] == "0" then index = index + 1 end
  return index <= #HASHES and index .. " " .. page[1] or nil
end

-- Deletes expired records. A pass over all of them begins when the earliest expiry has come.
function scanning.sweep()
  local cursor, due = context.get("records_cursor"), tonumber(context.meta.records_due)
  local live_left, left = MIN_SWEPT + 2 * context.number("records_written"), MAX_SWEPT
  context.set("records_written", false)
  if not cursor then
    if not due or due > context.now then return end
    cursor = ""
    context.set("records_due", false)
  end
  while cursor and live_left > 0 and left > 0 do
    cursor = scanning.scan(cursor, MIN_SWEPT, function(name, record)
      left = left - 1
      if record.expires <= context.now then return redis.call("HDEL", records.locate(name, 1)) end
      live_left = live_left - 1
      records.note_expiry(record.expires)
    end)
  end
  context.set("records_cursor", cursor or false)
end

return scanning
