-- The operations on what the namespace has stored, apart from commits. Each has a `verb`, and an answer's
-- `result` is what the verb returns, in MessagePack. All are safe to repeat.

local context = import("context")

local RECORDS_PER_PAGE = 100

local verbs = {}

-- Records are incomplete until a migration has ended.
local function refuse_during_migration()
  if context.meta.migration then error("the namespace is being migrated", 0) end
end

local function records()
  refuse_during_migration()
  return import("records")
end

local function saved_record(name, record) return { name, records().text(record), record.expires } end

-- `read_record` and `read_state` return a list of { name, text, expiry }, with 0 for no expiry. Commands use both,
-- and a job uses `read_record` to learn whether it is done without a lock request.
function verbs.read_record(operation)
  local record = records().find(operation.name)
  return { record and saved_record(operation.name, record) or nil }
end

function verbs.read_state(operation)
  local found, expiries = {}, import("expiries")
  for _, name in ipairs(operation.names) do
    local key = context.prefix .. "state:" .. name
    -- As in a grant, MGET takes a key of another type for missing, where GET would fail.
    local value, expires = redis.call("MGET", key)[1], expiries.time_of(key)
    if value and (expires or math.huge) > context.now then table.insert(found, { name, value, expires or 0 }) end
  end
  return found
end

-- Gives the next cursor, which is "" at the end, and a page of records.
function verbs.scan_records(operation)
  refuse_during_migration()
  local found = {}
  local cursor = import("scanning").scan(operation.cursor, RECORDS_PER_PAGE, function(stored_name, record)
    -- A record whose duplicates must have the same body can have a `tag`, a digest that includes the body. Its full
    -- name is then the tag and the name under which it is stored. Any other record's tag is empty.
    if record.expires > context.now then table.insert(found, saved_record(record.tag .. stored_name, record)) end
  end)
  return { cursor or "", found }
end

-- Adds the records that are missing, each given as { name, token, expiry, outputs }, and gives their number.
function verbs.add_records(operation)
  if context.closed == "full" then error("it is out of memory (maxmemory)", 0) end
  local added = 0
  for _, record in ipairs(operation.records) do
    if not records().find(record[1]) then
      records().write(unpack(record))
      added = added + 1
    end
  end
  return added
end

-- Gives a list that has the outputs of a lineage's job, if that has committed.
function verbs.read_receipt(operation) return { (import("receipts").find(operation.lineage)) } end

function verbs.match_redelivery(operation) return import("receipts").match(operation) end

function verbs.discard_checkpoint(operation) return import("checkpoints").discard(operation) end

function verbs.accept_loss() return import("loss").accept() end

return function(operation)
  -- An operation names an epoch if it rests on what was read then, as other data may have been put in place since.
  if operation.epoch and operation.epoch ~= tonumber(context.meta.epoch) then error("Redis has begun a new epoch", 0) end
  local verb = verbs[operation.verb] or import("witness")[operation.verb]
  return { result = cmsgpack.pack(verb(operation)) }
end
