-- The rules of receipts, which expose a redelivery, or a second copy, of a message whose job has committed. A
-- delivery has receipts from its arrival until its ack is known to be safe, so only the receipts of a delivery that
-- ended badly stay.
--
-- A receipt is a member of the sorted set `receipts`, which is ordered by its text:
--   <content> <id> <time> <holder> <first|copy> <kind>
-- The content and the id are the message's lineage. The holder names one delivery, as its session,
-- its channel and a serial. `first` marks a message as its producer sent it. The *stem* is all of a
-- receipt but its kind. The kinds:
--   held      the delivery has arrived
--   done      its job has committed; the hash `outputs` has what that sends, by lineage
--   copied    a copy of it may have been published
--   doubted   it or an equal message has had an effect, so it is to be a dead letter with the reason `maybe_done`
--   acked     the broker has received its ack; only a first message with no id gets this
--   ended     the delivery has ended with no safe ack
--   settled   the lineage's job has committed, and that delivery is over
--   kept      a further copy of the message can come at any time, so the lineage's commit must stay known
--
-- A delivery has had an *effect* if it is done, copied or doubted. It is *taken* once a redelivery may have replaced
-- it, and may then have no further effect.
--
-- Receipts can be late, and reach Redis only after their message has come again. That redelivery has found
-- none, and has begun a second lineage of the message. Such a lineage's id ends in "r", and when it ends, the
-- hash `redeliveries` keeps the time at which it began. Only one of the two lineages may have an effect.

local context = import("context")
local RECEIPTS, OUTPUTS, TAKEN = context.prefix .. "receipts", context.prefix .. "outputs", context.prefix .. "taken"
local REDELIVERIES = context.prefix .. "redeliveries"

local DAY_MS = 24 * 3600 * 1000
-- Nothing tells whether the redelivery that a receipt waits for will ever come.
local RECEIPT_LIFE_MS = 366 * DAY_MS
local SWEEP_PERIOD_MS, MAX_SWEPT = 1000, 256
-- A replica reports twice a second, and `replicas` lists it for a while after each report.
local LISTED_FOR_MS, DEAD_AFTER_MS = 5000, 2000
-- A replica that was frozen can read a delivery this long after another replica has read its redelivery.
local IN_TRANSIT_MS = 10 * 60 * 1000
-- The id that a replica gives a message ends in a hexadecimal digit, and so never in this.
local BEGUN_BY_REDELIVERY = "r"

local receipts = {}

local function add(member) redis.call("ZADD", RECEIPTS, 0, member) end

local function parse(member)
  local stem, lineage, time, holder, first_or_copy, kind = string.match(member, "^((%S+ %S+) (%d+) (%S+) (%a+)) (%a+)$")
  local is_first = first_or_copy == "first"
  return { member = member, stem = stem, lineage = lineage, time = tonumber(time), holder = holder, is_first = is_first, kind = kind }
end

-- Returns the receipts whose first words are `prefix`. "!" is the character after the space.
local function members_of(prefix) return redis.call("ZRANGEBYLEX", RECEIPTS, "[" .. prefix .. " ", "(" .. prefix .. "!") end

-- Returns the deliveries that have receipts of a content or a lineage. The `has` of each maps a kind to its
-- receipt.
local function deliveries_of(prefix)
  local deliveries, by_holder = {}, {}
  for _, member in ipairs(members_of(prefix)) do
    local receipt = parse(member)
    local delivery = by_holder[receipt.holder]
    if not delivery then
      delivery = { holder = receipt.holder, session = string.match(receipt.holder, "^[^.]*"), is_first = receipt.is_first, has = {} }
      by_holder[receipt.holder], deliveries[#deliveries + 1] = delivery, delivery
    end
    delivery.has[receipt.kind] = member
    -- A delivery that never got the answer to its match ends under a lineage of its own.
    if receipt.kind ~= "ended" or not delivery.stem then
      delivery.stem, delivery.lineage, delivery.time = receipt.stem, receipt.lineage, receipt.time
    end
  end
  return deliveries
end

local function has_effect(delivery) return delivery.has.done or delivery.has.copied or delivery.has.doubted end

local function is_begun_by_redelivery(receipt)
  return receipt.is_first and string.sub(receipt.lineage, -1) == BEGUN_BY_REDELIVERY
end

-- A content is a digest in base64. Its first two characters name its field of `redeliveries`, which bounds that hash
-- at 4,096 fields.
local function field_of(content) return string.sub(content, 1, 2) end

local function last_begun_by_redelivery(content) return tonumber(redis.call("HGET", REDELIVERIES, field_of(content))) or 0 end

-- Removes all of a delivery's receipts but `settled` and `kept`, which speak for the whole lineage.
local function remove_open_receipts(delivery)
  for kind, member in pairs(delivery.has) do
    if kind ~= "settled" and kind ~= "kept" then redis.call("ZREM", RECEIPTS, member) end
  end
end

-- The replica of a delivery that seems to be over may be alive after all, and may even hold an equal message.
-- So the sorted set `taken` keeps that delivery from committing and from adding a receipt, and without one it
-- can be neither copied nor acked as a duplicate.
local function mark_as_taken(delivery)
  local expires = context.integer(context.now + DAY_MS)
  redis.call("ZADD", TAKEN, expires, delivery.holder, expires, delivery.session)
  context.set("taken_until", expires)
end

-- Ends the receipts of a delivery whose message seems to have come again.
local function take_over(delivery)
  remove_open_receipts(delivery)
  if delivery.has.done then add(delivery.stem .. " settled") end
  if delivery.has.copied then add(delivery.stem .. " kept") end
  if not delivery.has.ended then mark_as_taken(delivery) end
end

-- Makes sure that deliveries which seem to be over have no effect any more, and keeps their receipts.
local function end_all(deliveries)
  for _, delivery in ipairs(deliveries) do
    if not delivery.has.ended then
      mark_as_taken(delivery)
      delivery.has.ended = delivery.stem .. " ended"
      add(delivery.has.ended)
    end
  end
end

function receipts.is_taken(holder) return redis.call("ZSCORE", TAKEN, holder) ~= false end

-- Whether any delivery of the calling session is taken. Few live sessions ever have one, so this spares the others
-- a look at each delivery.
function receipts.is_any_taken() return context.meta.taken_until and receipts.is_taken(context.session) end

function receipts.exists(member) return redis.call("ZSCORE", RECEIPTS, member) ~= false end

-- Returns the outputs of a lineage's job, if that job has committed. They have the form of a record, with 0 for its
-- token.
function receipts.find(lineage)
  for _, member in ipairs(members_of(lineage)) do
    local kind = string.match(member, "%a+$")
    if kind == "done" or kind == "settled" then return "0 " .. (redis.call("HGET", OUTPUTS, lineage) or "") end
  end
end

-- Adds a field to the JSON of a lineage's outputs, which tells a later duplicate not to send them again.
local function mark_as_sent(lineage)
  local outputs, mark = redis.call("HGET", OUTPUTS, lineage), '{"is_sent":true,'
  if outputs and string.sub(outputs, 1, #mark) ~= mark then redis.call("HSET", OUTPUTS, lineage, mark .. string.sub(outputs, 2)) end
end

local function ends_in(text, ending) return string.sub(text, -#ending) == ending end

-- Does what `release` would, if the lineage has only receipts that need none of its rules, and says whether it has.
-- Those are the delivery's own, unless it is both copied and done. If it is a first message that is not done, they
-- are also the `held` and `done` of its copies, which stay.
local function release_simply(stem, lineage, has_sent_follow_ups)
  local own, has, others = {}, {}, 0
  for _, member in ipairs(members_of(lineage)) do
    if string.find(member, stem, 1, true) == 1 then
      own[#own + 1], has[string.sub(member, #stem + 2)] = member, true
    elseif ends_in(member, " copy held") or ends_in(member, " copy done") then
      others = others + 1
    else
      return false
    end
  end
  if #own == 0 or has.kept or has.settled or has.copied and has.done then return false end
  if others > 0 and (has.done or has_sent_follow_ups or not ends_in(stem, " first")) then return false end
  redis.call("ZREM", RECEIPTS, unpack(own))
  if others == 0 then redis.call("HDEL", OUTPUTS, lineage) end
  return true
end

-- Ends the receipts of a delivery whose ack is safe. Its lineage's commit stays known for as long as
-- another delivery has a receipt. A redelivery also ends those of the lineage's other deliveries that are, like itself,
-- first messages or copies, as it is taken to repeat them. It does not if it has been copied: a copy of a copy is a
-- copy too, so they may be that copy's, and an earlier `done` must stay for the copy to find.
-- With `has_sent_follow_ups`, the caller releases the follow-ups' receipts next, after which a follow-up that was sent
-- again would pass for new. So outputs that stay are marked as sent.
-- With `keeps_commit`, a further message of the lineage may exist, so a `kept` receipt stays.
local function release(stem, keeps_commit, is_redelivery, has_sent_follow_ups)
  local lineage = string.sub(stem, 1, string.find(stem, " ", string.find(stem, " ", 1, true) + 1, true) - 1)
  local is_usual = not (keeps_commit or is_redelivery or ends_in(lineage, BEGUN_BY_REDELIVERY))
  if is_usual and release_simply(stem, lineage, has_sent_follow_ups) then return end
  local own = parse(stem .. " held")
  local is_copied = receipts.exists(stem .. " copied")
  -- A release that is repeated, or whose delivery is taken, no longer knows whether that was copied.
  local ends_others = is_redelivery and not is_copied and (receipts.exists(own.member) or receipts.exists(stem .. " done"))
  -- A redelivery can be deferred before it is found done, and its copy must still be found so.
  if keeps_commit or is_copied and receipts.exists(stem .. " done") then add(stem .. " kept") end
  if is_begun_by_redelivery(own) and own.time > last_begun_by_redelivery(own.lineage) then
    redis.call("HSET", REDELIVERIES, field_of(own.lineage), context.integer(own.time))
  end
  for _, delivery in ipairs(deliveries_of(own.lineage)) do
    -- A delivery that is neither held nor has had an effect only has stray `ended` or `acked` receipts to lose.
    local is_open = delivery.has.held or has_effect(delivery)
    if delivery.holder == own.holder or not is_open then
      remove_open_receipts(delivery)
      if delivery.has.done then add(stem .. " settled") end
    elseif delivery.is_first == own.is_first and (delivery.has.held or delivery.has.done) then
      if ends_others or delivery.has.ended and not has_effect(delivery) then take_over(delivery) end
    end
  end
  local rest = members_of(own.lineage)
  for _, member in ipairs(rest) do
    if not ends_in(member, "settled") then return has_sent_follow_ups and mark_as_sent(own.lineage) end
  end
  if #rest > 0 then redis.call("ZREM", RECEIPTS, unpack(rest)) end
  redis.call("HDEL", OUTPUTS, own.lineage)
end

-- Adds, removes and releases receipts. `added` has a score before each member, and `released` has the arguments of
-- `release`. This is safe to repeat. Returns the holders whose receipts were not added, as those deliveries are
-- taken.
function receipts.update(added, removed, released)
  local taken = {}
  if #added > 0 and receipts.is_any_taken() then
    for at = 2, #added, 2 do
      local holder = parse(added[at]).holder
      if receipts.is_taken(holder) then table.insert(taken, holder) else add(added[at]) end
    end
  elseif #added > 0 then
    redis.call("ZADD", RECEIPTS, unpack(added))
  end
  if #removed > 0 then redis.call("ZREM", RECEIPTS, unpack(removed)) end
  for _, arguments in ipairs(released) do release(unpack(arguments)) end
  return taken
end

local function last_report_of(session)
  return (tonumber(redis.call("ZSCORE", context.prefix .. "replicas", session)) or 0) - LISTED_FOR_MS
end

local function is_session_alive(session)
  -- No replica could report while Redis was stalled, restarting or failing over.
  -- `reachable_since` is when calls last resumed after a silence, and an epoch is named by its start in
  -- microseconds.
  local silent_since = math.max(last_report_of(session), context.number("reachable_since"), tonumber(context.meta.epoch) / 1000)
  return context.now - silent_since < DEAD_AFTER_MS
end

-- Returns the last time at which a redelivery began a lineage of the content. A message that arrived by then may have
-- gone on under that lineage.
local function find_last_begun(deliveries, content)
  local begun_at = last_begun_by_redelivery(content)
  for _, delivery in ipairs(deliveries) do
    if is_begun_by_redelivery(delivery) then begun_at = math.max(begun_at, delivery.time) end
  end
  return begun_at
end

-- The receipt of a copy can be late, and that copy is then never sent. If its message has gone on under a second
-- lineage, the receipt stays behind, and must not draw a redelivery away from that lineage or from an equal message's.
-- A message with no id becomes a dead letter in such doubt, and a job that is remembered has its record.
local function may_be_stale_copy(delivery, request, begun_at)
  local is_only_copied = delivery.has.copied and not delivery.has.done and not delivery.has.doubted
  return is_only_copied and delivery.time <= begun_at and request.has_id and not request.is_remembered
end

-- Sorts the deliveries of first messages: those that are over and had an effect, those that are over and
-- may have had none, and those that a live replica may still ack.
local function classify_deliveries(deliveries, request, begun_at)
  local effects, unstarted, live, is_alive = {}, {}, {}, {}
  for _, delivery in ipairs(deliveries) do
    local session = delivery.session
    if is_alive[session] == nil then
      is_alive[session] = session == context.session or not request.is_only_consumer and is_session_alive(session)
    end
    if delivery.is_first and (delivery.has.held or has_effect(delivery)) then
      local is_effect = has_effect(delivery) and not may_be_stale_copy(delivery, request, begun_at)
      table.insert(is_alive[session] and not delivery.has.ended and live or is_effect and effects or unstarted, delivery)
    end
  end
  return effects, unstarted, live
end

local function find_unacked_of_lineage(deliveries, lineage)
  for _, delivery in ipairs(deliveries) do
    if delivery.lineage == lineage and not delivery.has.acked then return delivery end
  end
end

-- A delivery that had no effect was never acked, so its message is sure to come again, and an equal one
-- can stand in for it. That does not hold if the message may have gone on under a second lineage.
local function find_sure_to_return(unstarted, begun_at)
  for _, candidate in ipairs(unstarted) do
    if candidate.time > begun_at + IN_TRANSIT_MS then return candidate end
  end
end

-- Among deliveries that may be of one message, this prefers one whose lineage has had an effect. Of several, it
-- takes the latest, as a message goes on from an earlier lineage to one that a redelivery begins.
local function find_furthest_along(unstarted, deliveries)
  local has_had_effect = {}
  for _, delivery in ipairs(deliveries) do
    if has_effect(delivery) or delivery.has.kept or delivery.has.settled then has_had_effect[delivery.lineage] = true end
  end
  local latest
  for _, candidate in ipairs(unstarted) do
    local is_later = not latest or candidate.time > latest.time or candidate.time == latest.time and is_begun_by_redelivery(candidate)
    if has_had_effect[candidate.lineage] and is_later then latest = candidate end
  end
  return latest or unstarted[1]
end

local function find_likeliest_to_return(effects)
  for _, effect in ipairs(effects) do
    if not effect.has.acked then return effect end
  end
  return effects[1]
end

-- Whether one of the live deliveries may be the message that `holder` has. One that arrived after the time `latest` is
-- another message, unless a redelivery began its lineage: that time is when its replica asked, which may have stalled.
local function may_be_held(live, holder, latest)
  -- A channel that is still open cannot be delivered a message that it holds.
  local channel = string.match(holder, "^.*%.")
  for _, delivery in ipairs(live) do
    local may_be_earlier = delivery.time <= latest or is_begun_by_redelivery(delivery)
    if may_be_earlier and string.sub(delivery.holder, 1, #channel) ~= channel then return true end
  end
  return false
end

-- A doubted delivery makes no lock request, which would find its lineage's outputs to send. So `record` has them.
local function matched(lineage, time, is_doubted)
  return { lineage = lineage, time = time, is_maybe_done = is_doubted, record = is_doubted and receipts.find(lineage) or "" }
end

-- Finds the earlier delivery of a first message that has been redelivered, and takes its place. Safe to repeat.
--   content, id, holder  the redelivery's own
--   since                when it first asked, or 0
--   known_id             the id of the lineage that has the message's place in an ordered queue, if any
--   has_id               the job has an id, so equal messages are one job
--   is_remembered        the job's record and the lock on its id keep it apart from a delivery that is still live
--   is_only_consumer     no other session holds deliveries of the queue
--   needs_state          the job waits while Redis has lost data
-- Returns the lineage and the time of its receipts. With no lineage, the caller must ask again with that time.
function receipts.match(request)
  local deliveries = deliveries_of(request.content)
  for _, own in ipairs(deliveries) do
    if own.holder == request.holder then return matched(own.lineage, own.time, own.has.doubted ~= nil) end
  end

  -- Receipts take their times from tokens, which stay ahead of a clock that has gone back.
  local since = request.since > 0 and request.since or math.floor(context.next_token() / 1000)
  if request.needs_state and context.meta.loss then return { time = since } end
  local begun_at = find_last_begun(deliveries, request.content)
  local effects, unstarted, live = classify_deliveries(deliveries, request, begun_at)
  -- A sequencer acks a message only after its place has been noted as sent on. So the delivery that has an unsent place
  -- is sure to come again, even if it has been copied, and whichever equal message gets that place stands in for it.
  local known_lineage = request.known_id and request.content .. " " .. request.known_id
  local known = find_unacked_of_lineage(unstarted, known_lineage) or find_unacked_of_lineage(effects, known_lineage)
  local previous = known or find_sure_to_return(unstarted, begun_at) or find_likeliest_to_return(effects)
  if not previous then
    local must_wait = not request.is_remembered and not request.is_only_consumer and may_be_held(live, request.holder, since)
    if must_wait then return { time = since } end
    -- Any of these may be an earlier delivery of this very message.
    end_all(unstarted)
    previous = find_furthest_along(unstarted, deliveries)
  end
  local new = { lineage = request.content .. " " .. request.id .. BEGUN_BY_REDELIVERY, time = since, has = {} }
  local earlier = previous or request.is_remembered and live[1] or new

  -- The ack of a message that had an effect may have arrived, and this may be an equal message.
  local is_doubted = earlier.has.doubted ~= nil
  if not request.has_id and has_effect(earlier) then
    -- `receipts_since` is the token at which Redis was last found to have possibly lost receipts.
    local may_lack_receipts = earlier.time < math.floor(context.number("receipts_since") / 1000)
    -- This may be another message if the earlier delivery was acked, if its replica still took the message for its own
    -- after this redelivery had arrived, or if equal messages have receipts.
    local may_be_another = earlier.has.acked ~= nil or not earlier.has.ended and last_report_of(earlier.session) > since
    for _, others in ipairs({ effects, unstarted, live }) do
      for _, other in ipairs(others) do may_be_another = may_be_another or other.lineage ~= earlier.lineage end
    end
    is_doubted = is_doubted or may_lack_receipts or may_be_another and not known
  end
  local stem = earlier.lineage .. " " .. context.integer(earlier.time) .. " " .. request.holder .. " first "
  add(stem .. (is_doubted and "doubted" or previous and previous.has.done and "done" or "held"))
  if previous then take_over(previous) end
  -- The caller may have lost the answer to an earlier match, which another redelivery has taken since.
  redis.call("ZREM", TAKEN, request.holder)
  return matched(earlier.lineage, earlier.time, is_doubted)
end

-- Deletes what has expired of `taken`, and of the next page of receipts.
function receipts.sweep()
  if math.abs(context.now - context.number("receipts_swept_at")) < SWEEP_PERIOD_MS then return end
  context.set("receipts_swept_at", context.now)
  redis.call("ZREMRANGEBYSCORE", TAKEN, "-inf", context.integer(context.now))
  if context.number("taken_until") <= context.now then context.set("taken_until", false) end

  local members = redis.call("ZRANGEBYLEX", RECEIPTS, "(" .. (context.get("receipts_cursor") or ""), "+", "LIMIT", 0, MAX_SWEPT)
  for _, member in ipairs(members) do
    local receipt = parse(member)
    if receipt.time + RECEIPT_LIFE_MS < context.now then
      redis.call("ZREM", RECEIPTS, member)
      if not receipts.find(receipt.lineage) then redis.call("HDEL", OUTPUTS, receipt.lineage) end
    end
  end
  context.set("receipts_cursor", #members == MAX_SWEPT and members[#members])
end

return receipts
