-- The records of done jobs, by which a producer's duplicates are known. A record is a field of the hash
-- `records:<first character of its name>`. Its value is the commit's token, its expiry (ms), a tag, and
-- the job's outputs. A record has no Redis key of its own, as that would take three times the memory.
--
-- A record's name is a digest of its job's queue, type and id. If the job's config has no `id`, the id is the message's
-- `message_id`, and a duplicate must have the same body too. Such a record has a name of double length: a digest that
-- includes the body, and then the usual one. The record stands under the second, where the result is looked for, and is
-- tagged with the first. When a job with the same id and another body takes that field, the record moves to its first name.

local context = import("context")

-- HEADER packs the token in 7 bytes, the expiry in 6, and the tag after a byte with its length.
local NAME_LENGTH, HEADER = 15, ">I7I6Bc0"
-- A name is base64url, so each of these characters has a hash.
local HASHES = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-_"
-- A sweep looks at MIN_SWEPT live records, and two more for each that was written since the last. It stops in any case
-- after about MAX_SWEPT records, expired ones included.
local MIN_SWEPT, MAX_SWEPT = 256, 4000

local records = { NAME_LENGTH = NAME_LENGTH }

local function hash_key(name) return context.prefix .. "records:" .. string.sub(name, 1, 1) end

local function decode(value)
  local token, expires, tag, rest = struct.unpack(HEADER, value)
  return { token = token, expires = expires, tag = tag, outputs = string.sub(value, rest) }
end

local function get(name)
  local value = redis.call("HGET", hash_key(name), string.sub(name, 2))
  local record = value and decode(value)
  return record and record.expires > context.now and record
end

local function put(name, token, expires, tag, outputs)
  redis.call("HSET", hash_key(name), string.sub(name, 2), struct.pack(HEADER, token, expires, #tag, tag) .. outputs)
end

-- The live record with this name, if there is one.
function records.find(name)
  if #name <= NAME_LENGTH then return get(name) end
  local tag = string.sub(name, 1, NAME_LENGTH)
  local record = get(string.sub(name, NAME_LENGTH + 1))
  return record and record.tag == tag and record or get(tag)
end

-- A record as callers read it: its token, a space, and its outputs.
function records.text(record) return context.integer(record.token) .. " " .. record.outputs end

-- `records_due` is the earliest expiry.
local function note_expiry(expires)
  local due = tonumber(context.meta.records_due)
  if not due or expires < due then context.set("records_due", expires) end
end

function records.write(name, token, expires, outputs)
  local tag = ""
  if #name > NAME_LENGTH then
    tag, name = string.sub(name, 1, NAME_LENGTH), string.sub(name, NAME_LENGTH + 1)
    local old = get(name)
    if old and old.tag ~= "" and old.tag ~= tag then put(old.tag, old.token, old.expires, "", old.outputs) end
  end
  put(name, token, expires, tag, outputs)
  note_expiry(expires)
  context.set("records_written", context.number("records_written") + 1)
end

-- Calls `visit` with the name and the contents of about `count` records, expired ones included.
-- A cursor is "" at first. Returns the next cursor, or nil after the last record.
function records.scan(cursor, count, visit)
  local index, within = string.match(cursor, "^(%d+) (%d+)$")
  index = tonumber(index) or 1
  local first = string.sub(HASHES, index, index)
  local page = redis.call("HSCAN", hash_key(first), within or "0", "COUNT", count)
  for at = 1, #page[2], 2 do visit(first .. page[2][at], decode(page[2][at + 1])) end
  if page[1] == "0" then index = index + 1 end
  return index <= #HASHES and index .. " " .. page[1] or nil
end

-- Deletes expired records. A pass over all of them begins when the earliest expiry has come.
function records.sweep()
  local cursor, due = context.get("records_cursor"), tonumber(context.meta.records_due)
  local live_left, left = MIN_SWEPT + 2 * context.number("records_written"), MAX_SWEPT
  context.set("records_written", false)
  if not cursor then
    if not due or due > context.now then return end
    cursor = ""
    context.set("records_due", false)
  end
  while cursor and live_left > 0 and left > 0 do
    cursor = records.scan(cursor, MIN_SWEPT, function(name, record)
      left = left - 1
      if record.expires <= context.now then return redis.call("HDEL", hash_key(name), string.sub(name, 2)) end
      live_left = live_left - 1
      note_expiry(record.expires)
    end)
  end
  context.set("records_cursor", cursor or false)
end

return records
