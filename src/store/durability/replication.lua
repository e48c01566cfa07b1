-- Makes the write that comes before a WAIT, so that the WAIT covers all earlier writes of any connection. It also
-- says how many of Redis's replicas must confirm the write.
--
-- A replica that drops off the primary's list may have been promoted, and then this primary's writes
-- are lost. So the meta hash's `replicas` falls only after a while, and when the caller allows it. A caller whose
-- config waits for no replicas sets it to 0 at once, as its commits are acked with no replica's confirmation.
--
-- ARGV     the version of the keys' layout; the caller's session; its longest lease (ms); its epoch;
--          "1" if `replicas` may fall; "1" if the caller waits for replicas at all
-- Returns  in MessagePack: the summary (this write's position, the last commit, and any loss); the replicas that are
--          listed, online and expected; and whether fewer than expected have been online for long

-- A missing replica is expected for this long, which is longer than Sentinel takes to announce a failover.
local MISSING_FOR_MS = 5000

local context = import("context")
if context.meta.format ~= ARGV[1] or context.meta.epoch ~= ARGV[4] then return redis.error_reply("EPOCH the caller must join again") end
context.allow_writes()

local info = redis.call("INFO", "replication")
local _, online = string.gsub(info, "state=online", "")
local may_expect_fewer, waits_for_replicas = ARGV[5] == "1", ARGV[6] == "1"
local is_overdue = false
if not waits_for_replicas then
  context.set("replicas", 0)
elseif online >= context.number("replicas") then
  context.set("replicas", online)
  if context.get("replica_missing_since") then context.set("replica_missing_since", false) end
elseif not context.get("replica_missing_since") then
  context.set("replica_missing_since", context.now)
else
  is_overdue = math.abs(context.now - context.number("replica_missing_since")) >= MISSING_FOR_MS
  -- The caller allows this once it has seen `is_overdue`, and has made sure that this Redis is still the primary.
  if is_overdue and may_expect_fewer then context.set("replicas", online) end
end

-- If Redis forgets its locks, it grants nothing until the longest lease has run out.
import("loss").note_lease(tonumber(ARGV[3]))
-- By this id, join.lua tells whether a new primary was promoted from among the replicas of this one.
context.set("replication_id", context.info_field(info, "master_replid") or "")
context.set("token", context.next_token())
context.save_meta()
local listed = tonumber(context.info_field(info, "connected_slaves")) or 0
return cmsgpack.pack({ context.summary(context.last_token), listed, online, context.number("replicas"), is_overdue })
