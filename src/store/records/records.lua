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

local records, call = { NAME_LENGTH = NAME_LENGTH }, redis.call

-- The key of each hash that this call has used, by the code of its character.
local hash_keys = {}

local function hash_key(code)
  hash_keys[code] = hash_keys[code] or context.prefix .. "records:" .. string.char(code)
  return hash_keys[code]
end

-- Returns the hash and the field of the name that begins at `first` in `names`.
function records.locate(names, first)
  return hash_key(string.byte(names, first)), string.sub(names, first + 1, first + NAME_LENGTH - 1)
end

function records.decode(value)
  local token, expires, tag, rest = struct.unpack(HEADER, value)
  return { token = token, expires = expires, tag = tag, outputs = string.sub(value, rest) }
end

local function encode(token, expires, tag, outputs) return struct.pack(HEADER, token, expires, #tag, tag) .. outputs end

local function get(hash, field)
  local value = call("HGET", hash, field)
  local record = value and records.decode(value)
  return record and record.expires > context.now and record
end

-- The live record with this name, if there is one.
function records.find(name)
  local tagged = #name > NAME_LENGTH and get(records.locate(name, NAME_LENGTH + 1))
  return tagged and tagged.tag == string.sub(name, 1, NAME_LENGTH) and tagged or get(records.locate(name, 1))
end

-- A record as callers read it: its token, a space, and its outputs.
function records.text(record) return context.integer(record.token) .. " " .. record.outputs end

-- `records_due` is the earliest expiry.
function records.note_expiry(expires)
  local due = tonumber(context.meta.records_due)
  if not due or expires < due then context.set("records_due", expires) end
end

-- Writes a record, of which the caller must then tell `note_written`.
function records.put(name, token, expires, outputs)
  local tag = #name > NAME_LENGTH and string.sub(name, 1, NAME_LENGTH) or ""
  local hash, field = records.locate(name, #tag + 1)
  local value = encode(token, expires, tag, outputs)
  if call("HSETNX", hash, field, value) == 1 then return end
  local old = tag ~= "" and get(hash, field)
  if old and old.tag ~= "" and old.tag ~= tag then
    local first_hash, first_field = records.locate(old.tag, 1)
    call("HSET", first_hash, first_field, encode(old.token, old.expires, "", old.outputs))
  end
  call("HSET", hash, field, value)
end

-- Tells the sweep how many records have been written, and when the first of them expires.
function records.note_written(count, expires)
  records.note_expiry(expires)
  context.set("records_written", context.number("records_written") + count)
end

function records.write(name, token, expires, outputs)
  records.put(name, token, expires, outputs)
  records.note_written(1, expires)
end

return records
