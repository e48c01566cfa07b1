-- Stores the checkpoints of jobs. The hash `checkpoints:<name>` is for the jobs with one queue, type and id. A field is
-- the digest of a job's body and debounce number, with "dead " before it while the job is a dead letter. A value is the
-- token of the run that saved it, the time of that, and JSON, with a space between them.
--
-- `checkpointed_jobs` in the meta hash has the name of each job type that has ever saved one, each followed by a space.
-- Every reply tells of it, so that no job of another type need look for a checkpoint.

local context, expiries = import("context"), import("expiries")

local LIFE_MS = 366 * 24 * 3600 * 1000
local DEAD = "dead "

local checkpoints = {}

local function is_saved_after(token, key, field)
  local saved_by = tonumber(string.match(redis.call("HGET", key, field) or "", "^%d+"))
  return saved_by ~= nil and saved_by > token
end

-- Saves a checkpoint { job, key, field, json } for a request that holds a live lease; safe to repeat.
function checkpoints.save(request, checkpoint)
  local key = context.prefix .. checkpoint.key
  -- Two runs of a job that locks neither its id nor a write key can overlap. The later one then decides.
  if is_saved_after(request.token, key, checkpoint.field) then return end
  local jobs = context.meta.checkpointed_jobs or ""
  if not string.find(" " .. jobs, " " .. checkpoint.job .. " ", 1, true) then
    context.set("checkpointed_jobs", jobs .. checkpoint.job .. " ")
  end
  expiries.add(key, context.now + LIFE_MS)
  local stamp = context.integer(request.token) .. " " .. context.integer(context.now) .. " "
  redis.call("HSET", key, checkpoint.field, stamp .. checkpoint.json)
end

function checkpoints.remove(key, field)
  if redis.call("HDEL", key, field, DEAD .. field) > 0 and redis.call("EXISTS", key) == 0 then expiries.remove(key) end
end

-- Moves a dead job's checkpoint to where only a replay of its letter looks.
local function keep_for_replay(key, field)
  local value = redis.call("HGET", key, field)
  if not value then return end
  redis.call("HSET", key, DEAD .. field, value)
  redis.call("HDEL", key, field)
end

-- Takes a checkpoint out of the reach of a job that is sent anew; safe to repeat. Rust's `CheckpointDiscard` has the fields.
function checkpoints.discard(discard)
  local change = discard.keeps_for_replay and keep_for_replay or checkpoints.remove
  for _, name in ipairs(discard.name.keys) do
    local key, field = context.prefix .. name, discard.name.field
    if not (discard.token and is_saved_after(discard.token, key, field)) then change(key, field) end
  end
  return nil
end

return checkpoints
