-- A session runs this script before its first call on a connection. It finds out whether Redis still has all that
-- it had, and creates or migrates the namespace.
--
-- An epoch is named by its first token. When one ends, the hash `epochs` keeps its last token, so a session can tell
-- which of its writes have survived.
--
-- A change to a place counts as a commit, so a Redis that has all commits has all places. The witness names the last
-- commit of a fleet that has drained, but lags behind one that runs. So if replicas ran when Redis restarted, only they
-- can show that no places are missing. The meta hash lists them in `unchecked_replicas` until each has joined again.
-- If one is still listed when the pause ends, the places count as lost.
--
-- ARGV[1]  the caller's format. ARGV[2] is its session and ARGV[3] is unused, so that they stand as in call.lua.
-- ARGV[4]  in MessagePack:
--            seen           the epoch and the token that the caller last saw, or zeros
--            commit         the epoch and the token of the latest commit that it knows to have been confirmed
--            has_state      the namespace held state then
--            epochs         the epochs whose last tokens it asks for
--            longest_lease  the longest lease of its config (ms)
--            is_replica     it is a replica, and not a command
--            is_durable     Redis writes each command to its disk before it answers
-- Returns  in MessagePack, the summary (the position, the last commit, whether there is state, and any loss);
--          for each of `epochs` its last token, or 0 if it is not in this history;
--          and the token at which the namespace was migrated from format 1, or 0

local context, loss = import("context"), import("loss")
local meta, caller = context.meta, cmsgpack.unpack(ARGV[4])
local EPOCHS = context.prefix .. "epochs"

local is_migrated = meta.format == "1" and caller.is_replica
if meta.format and meta.format ~= ARGV[1] and not is_migrated then return redis.error_reply("FORMAT " .. meta.format) end
context.allow_writes()

local info = redis.call("INFO", "server", "replication")
local function field(name) return context.info_field(info, name) or "" end
local server, stored_token = field("run_id"), context.last_token
-- A primary that was a replica before, or has restarted from a snapshot, names the history that it continues.
-- Any other has only zeros there, which gives nil.
local predecessor = string.match(field("master_replid2"), "^.*[^0].*$")

local function last_token_of(epoch)
  if epoch == tonumber(meta.epoch) then return context.last_token end
  return tonumber(redis.call("HGET", EPOCHS, context.integer(epoch))) or 0
end

local function begin_epoch()
  if meta.epoch then redis.call("HSET", EPOCHS, meta.epoch, context.integer(stored_token)) end
  context.set("epoch", context.next_token())
  context.set("server", server)
  context.set("predecessor", predecessor or false)
  -- These count Redis's own replicas and its evicted keys, and are not known yet for the new primary.
  context.set("replicas", false)
  context.set("evicted", false)
end

-- Stores `sessions`, which has spaces between its ids. The caller is left out, as this call checks its commits.
local function set_unchecked_replicas(sessions)
  local others = {}
  for session in string.gmatch(sessions, "%S+") do
    if session ~= context.session then table.insert(others, session) end
  end
  context.set("unchecked_replicas", #others > 0 and table.concat(others, " "))
end

-- Begins a new epoch, and notes what may be lost. This runs if another Redis process has the namespace now, if this
-- process has been a replica meanwhile, or if its data has gone back in time.
local function continue_on_other_primary(has_gone_back)
  -- The process started after the last token was given. A token is a time in microseconds.
  local is_restarted = (math.floor(context.now / 1000) - (tonumber(field("uptime_in_seconds")) or 0) + 1) * 1000000 > stored_token
  local is_promoted = predecessor and predecessor == context.get("replication_id")
  -- A Cluster has moved the namespace's hash slot to another node. Valkey calls the field `server_mode`.
  local has_moved = field("redis_mode") .. field("server_mode") == "cluster" and not is_restarted and not is_promoted
  local has_all_writes = has_moved or is_restarted and caller.is_durable and not is_promoted
  -- Sequencers wait for Redis's replicas, so a failover loses no place that they have relied on. Without `has_places`,
  -- receipts may be lost too, and `note_lost_writes` notes both losses. After a restart only the loss of receipts is
  -- noted at once, and the places are left for `unchecked_replicas` to check.
  local has_places = has_all_writes or is_promoted and not is_restarted and context.number("replicas") > 0
  if has_gone_back or not has_all_writes then loss.pause() end
  if has_gone_back or not has_places and not is_restarted then
    loss.note_lost_writes()
  elseif not has_places then
    loss.note_lost_receipts()
    -- This sorted set has the sessions of the fleet's replicas, not Redis's.
    local replicas = redis.call("ZRANGE", context.prefix .. "replicas", 0, -1)
    table.insert(replicas, context.get("unchecked_replicas") or "")
    set_unchecked_replicas(table.concat(replicas, " "))
  end
  begin_epoch()
  if is_restarted then context.set("evicted", 0) end
  -- A migration's SCAN cursor means nothing to another process, so the scan starts again.
  if meta.migration then import("migration").begin() end
end

-- `loss.pause` waits for the stored `longest_lease`. Sessions keep confirming that value, and `loss.note_lease` lowers
-- it once they have stopped. A new primary may merely have missed the latest confirmations, so a join only raises it.
if caller.longest_lease > context.number("longest_lease") then loss.note_lease(caller.longest_lease) end
local seen_epoch, seen_token = caller.seen[1], caller.seen[2]
if not meta.epoch then
  context.set("format", ARGV[1])
  -- `receipts_since` is the token from which on Redis is sure to have all receipts.
  context.set("receipts_since", not is_migrated and context.next_token())
  -- `places_since` is a marker that changes whenever places may be lost, and is only compared with the copy that each
  -- sequencer stores. Sequencers of format 1 stored the server's `run_id` there, so a migration starts with that.
  context.set("places_since", is_migrated and server or context.next_token())
  begin_epoch()
  if is_migrated then
    import("migration").begin()
    context.set("migrated_at", meta.epoch)
    context.set("commit", meta.epoch)
    context.set("commit_epoch", meta.epoch)
    -- Replicas that know only format 1 stop now, and their locks still have TTLs.
    if redis.call("EXISTS", context.prefix .. "sessions") == 1 then loss.pause() end
  end
else
  local has_gone_back = seen_epoch == tonumber(meta.epoch) and seen_token > stored_token
  local is_same_server = context.get("server") == server and (not predecessor or predecessor == context.get("predecessor"))
  if not is_same_server then
    continue_on_other_primary(false)
  elseif has_gone_back then
    continue_on_other_primary(true)
  end
end
context.set("replication_id", field("master_replid"))

local commit_epoch, commit_token = caller.commit[1], caller.commit[2]
-- The operator has accepted a loss up to the token `accepted`, or imported an export that reaches to `imported`.
local is_loss_accepted = math.max(context.number("accepted"), context.number("imported")) >= commit_token
if not is_loss_accepted and last_token_of(commit_epoch) < commit_token then
  if caller.has_state then context.set("has_state", "1") end
  loss.declare("it lacks commits that it had confirmed", commit_token)
elseif seen_epoch > 0 and last_token_of(seen_epoch) == 0 then
  loss.pause()
end

local last_tokens = {}
for i, epoch in ipairs(caller.epochs) do last_tokens[i] = last_token_of(epoch) end
set_unchecked_replicas(context.get("unchecked_replicas") or "")
context.set("token", context.next_token())
context.save_meta()
return cmsgpack.pack({ context.summary(context.last_token), last_tokens, context.number("migrated_at") })
