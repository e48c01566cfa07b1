-- Redis's side of the witness. A queue's witness is an exchange in RabbitMQ whose name has the token of a recent
-- commit, and a Redis that does not know that commit has lost data. In this file a *position* is that token alone,
-- without its epoch. To *write* the witness is to declare a new exchange and delete the earlier ones.
--
-- These fields of the meta hash matter here:
--   commit       the token of the latest commit
--   has_state    set once the namespace has held state
--   loss         set while jobs wait because data is lost; `lost_commit` is the latest commit known to be gone
--   accepted     the token up to which the operator has accepted that commits may be missing
--   imported     the latest commit of the last export that was imported; `imported_at` is the token of that import
--
-- The hash `witnesses` has, for each queue:
--   positions   the commits that may have an exchange in RabbitMQ, oldest first
--   begun_at    when a replica last began to write one (ms)
--   written     the token at which one last finished

local context = import("context")
local WITNESSES = context.prefix .. "witnesses"

-- Each writing changes RabbitMQ's metadata twice, so the fleet does it only this often for a queue.
local PERIOD_MS = 5000

local verbs = {}

local function load(queue)
  local packed = redis.call("HGET", WITNESSES, queue)
  return packed and cmsgpack.unpack(packed) or { positions = {}, begun_at = 0, written = 0 }
end

local function save(queue, witness) redis.call("HSET", WITNESSES, queue, cmsgpack.pack(witness)) end

-- Whether a loss has been accepted since the witness was last written, so that the witness proves nothing.
local function is_excused(witness) return context.number("accepted") > witness.written end

-- The commits that an export, which is a backup of the state, named when it was imported. The meta hash has them with
-- spaces between.
local function imported_positions()
  local positions = {}
  for position in string.gmatch(context.get("imported_positions") or "", "%d+") do table.insert(positions, tonumber(position)) end
  return positions
end

-- Gives the latest commit, and then each earlier one that a witness may name.
function verbs.list_witnessed()
  local positions, is_listed = { context.number("commit") }, { [context.number("commit")] = true }
  for _, packed in ipairs(redis.call("HVALS", WITNESSES)) do
    for _, position in ipairs(cmsgpack.unpack(packed).positions) do
      if not is_listed[position] then table.insert(positions, position) end
      is_listed[position] = true
    end
  end
  return positions
end

-- Returns the figures that tell whether Redis has the data that the witness has seen.
function verbs.read_witness(operation)
  local witness = load(operation.queue)
  return {
    positions = witness.positions,
    commit = context.number("commit"),
    imported = imported_positions(),
    lost_commit = context.number("lost_commit"),
    is_excused = is_excused(witness),
  }
end

-- Returns the position that the caller is to write, followed by those that it replaces. The list is empty if no
-- write is due. With `is_urgent` a write is always due.
function verbs.begin_witness(operation)
  local witness = load(operation.queue)
  local positions, commit = witness.positions, context.number("commit")
  -- Without state or places nothing can be lost but locks, so any position stands for the namespace.
  local is_behind = (context.meta.has_state or operation.is_ordered) and commit > 0 and commit ~= positions[#positions]
  -- One position is the settled case. With none there is no witness yet, and with more a write is unfinished.
  local is_due = (is_behind or #positions ~= 1 or is_excused(witness)) and math.abs(context.now - witness.begun_at) >= PERIOD_MS
  if context.meta.loss or not (is_due or operation.is_urgent) then return {} end
  -- Unless this is urgent, an unfinished write is repeated first. Before the first commit the witness names the token
  -- at which the epoch began. That does as well, since the check only asks whether Redis lists the witness's position.
  if #positions == 0 or is_behind and (#positions == 1 or operation.is_urgent) then
    table.insert(positions, commit > 0 and commit or tonumber(context.meta.epoch))
  end
  witness.begun_at = context.now
  save(operation.queue, witness)

  local all = { positions[#positions], unpack(positions, 1, #positions - 1) }
  -- After an import the exchanges that the export names may still exist, so they are replaced too.
  for _, imported in ipairs(context.number("imported_at") > witness.written and imported_positions() or {}) do
    if imported ~= all[1] then table.insert(all, imported) end
  end
  return all
end

-- Notes that `position` has its exchange, and that those before it have none.
function verbs.end_witness(operation)
  local witness = load(operation.queue)
  for at, position in ipairs(witness.positions) do
    if position == operation.position then
      witness.positions, witness.written = { unpack(witness.positions, at) }, context.next_token()
      save(operation.queue, witness)
      return true
    end
  end
  return false
end

-- Notes that the witness has seen data that Redis lacks. Grants pause until forgotten leases have run out, and receipts
-- and places count as incomplete. If state was among the data, `declare` also makes jobs wait for the operator; its 0
-- says that no particular commit is known to be lost.
function verbs.note_loss(operation)
  local loss = import("loss")
  if operation.has_state then
    context.set("has_state", "1")
    loss.declare("it is empty or out of date, or it is not the Redis that this namespace has used", 0)
  else
    loss.pause()
    loss.note_lost_writes()
  end
  return true
end

-- Notes that all of an export has been imported, which had each commit up to the greatest of `positions`.
function verbs.note_import(operation)
  local texts, latest = {}, 0
  for at, position in ipairs(operation.positions) do texts[at], latest = context.integer(position), math.max(latest, position) end
  context.set("imported", latest)
  context.set("imported_positions", table.concat(texts, " "))
  context.set("imported_at", context.next_token())
  return true
end

return verbs
