-- Records in the meta hash that Redis may have lost locks or data, which pauses grants or makes jobs wait.
--
-- The field `loss` has the cause while jobs wait.

local context = import("context")

-- A holder may have been granted its keys by the old primary this long after one of Redis's replicas took over.
local MARGIN_MS = 1000

local loss = {}

-- Each session says twice a second what its longest lease is. A shorter lease replaces the stored one only
-- once that has run out since it was last reported.
function loss.note_lease(lease)
  local longest = context.number("longest_lease")
  if lease >= longest or context.now > context.number("longest_lease_at") + longest + MARGIN_MS then
    context.set("longest_lease", lease)
    context.set("longest_lease_at", context.now)
  end
end

-- Grants nothing until each holder that Redis may have forgotten has stopped.
function loss.pause()
  local time = context.now + context.number("longest_lease") + MARGIN_MS
  context.set("paused_until", math.max(context.number("paused_until"), time))
end

-- Notes that Redis may lack some of the latest receipts.
function loss.note_lost_receipts() context.set("receipts_since", context.next_token()) end

-- Notes that the places of ordered queues may be wrong, so that their sequencers give them out anew.
function loss.note_lost_places()
  context.set("places_since", context.next_token())
  -- This lists the replicas that have yet to show that no place is missing, which no longer matters.
  context.set("unchecked_replicas", false)
end

function loss.note_lost_writes()
  loss.note_lost_receipts()
  loss.note_lost_places()
end

-- Notes that data is gone. `lost_commit` is the token of the latest commit that is known to be among it.
-- Jobs that need state wait from now on, if the namespace has held any.
function loss.declare(cause, lost_commit)
  loss.pause()
  loss.note_lost_writes()
  if not context.meta.has_state then return end
  context.set("loss", context.meta.loss or cause)
  context.set("lost_commit", math.max(context.number("lost_commit"), lost_commit))
end

-- Accepts the data as it is, for the operator. A missing commit up to the token `accepted` then counts as no loss.
-- Accepting is itself noted as a commit, so that the witness is written anew. Returns whether jobs were waiting.
function loss.accept()
  local was_lost, position = context.meta.loss ~= false, context.next_token()
  context.set("accepted", math.max(position, context.number("lost_commit")))
  context.set("commit", position)
  context.set("commit_epoch", context.meta.epoch)
  context.set("loss", false)
  context.set("lost_commit", false)
  return was_lost
end

return loss
