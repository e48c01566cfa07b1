-- What every file needs of the call that it runs in: key names, the clock, the meta hash, tokens and the reply. KEYS[1]
-- is the meta hash.

local clock = redis.call("TIME")

local context = {
  prefix = string.sub(KEYS[1], 1, -#"meta" - 1),
  session = ARGV[2],
  now_us = clock[1] * 1000000 + clock[2],
  -- While no new request is granted, this says why: "full" (out of memory), "paused" or "migrating". Requests that
  -- already stand in line can still be granted if it is "full", but not otherwise.
  closed = false,
  -- The latest expiry that this call has given to a request of its session.
  session_expires = 0,
  -- The Redis keys of the lines that may be able to move. A key can be listed more than once.
  changed = {},
  answers = {},
  -- The notices for each session, which say what became of its waiting requests.
  notices = {},
}
context.now = math.floor(context.now_us / 1000)
context.session_key = context.prefix .. "session:" .. context.session

-- The fields of the meta hash that most calls need are read at once, and a missing one is false. The table under
-- "The meta hash" in docs/format.md says what each holds.
local format, token, epoch, commit, commit_epoch, has_state, loss, paused_until, migration, upkept_at, policy,
  can_be_evicted, has_listed_state, ttl_until, taken_until, records_due, records_written,
  checkpointed_jobs = unpack(redis.call(
  "HMGET", KEYS[1], "format", "token", "epoch", "commit", "commit_epoch", "has_state", "loss", "paused_until",
  "migration", "upkept_at", "policy", "can_be_evicted", "has_listed_state", "ttl_until", "taken_until",
  "records_due", "records_written", "checkpointed_jobs"))
local meta = {
  format = format, epoch = epoch, commit = commit, commit_epoch = commit_epoch, has_state = has_state, loss = loss,
  paused_until = paused_until, migration = migration, upkept_at = upkept_at, policy = policy,
  can_be_evicted = can_be_evicted, has_listed_state = has_listed_state, ttl_until = ttl_until,
  taken_until = taken_until, records_due = records_due, records_written = records_written,
  checkpointed_jobs = checkpointed_jobs,
}
context.meta, context.last_token = meta, tonumber(token) or 0

-- Redis serves nobody else during a call. So work that grows with keys or waiters counts its cost, in
-- about the time of one command, and leaves the rest for a later call once this much is spent.
local MAX_COST = 6000
local cost = 0

function context.add_cost(commands) cost = cost + commands end

function context.is_over_budget() return cost >= MAX_COST end

-- Unpacks a request or a place, which names all keys of its job.
function context.unpack_keys(packed)
  local job = cmsgpack.unpack(packed)
  cost = cost + #packed / 512 + (#job.writes + #job.reads) / 8
  return job
end

-- Formats a whole number. Lua's own conversion keeps only 14 digits.
function context.integer(number) return string.format("%d", number) end

-- Lua's `unpack` fails near 8,000 values. This number is even, so it splits no pair.
local MAX_ARGUMENTS = 4000

-- Runs a command with the items of `list` after `key`, if there is a key, in as many parts as Lua needs.
function context.call_with_pairs(command, key, list)
  for first = 1, #list, MAX_ARGUMENTS do
    local last = math.min(first + MAX_ARGUMENTS - 1, #list)
    if key then redis.call(command, key, unpack(list, first, last)) else redis.call(command, unpack(list, first, last)) end
  end
end

local changed_fields = {}

-- Changes a field of the meta hash, which `save_meta` then writes. False deletes it at once.
function context.set(field, value)
  if type(value) == "number" then value = context.integer(value) end
  if meta[field] == value then return end
  meta[field], changed_fields[field] = value, value or nil
  if not value then redis.call("HDEL", KEYS[1], field) end
end

-- Reads any field of the meta hash.
function context.get(field)
  if meta[field] == nil then meta[field] = redis.call("HGET", KEYS[1], field) end
  return meta[field]
end

-- Reads a field of the meta hash that holds a number. A missing field counts as 0.
function context.number(field) return tonumber(context.get(field)) or 0 end

function context.save_meta()
  local fields = {}
  for field, value in pairs(changed_fields) do
    fields[#fields + 1] = field
    fields[#fields + 1] = value
  end
  if #fields == 0 then return end
  redis.call("HSET", KEYS[1], unpack(fields))
  changed_fields = {}
end

-- Out of memory, Redis refuses a script's first write if that can grow it, and no write after one that
-- cannot. This makes such a write, which changes nothing.
function context.allow_writes() redis.call("HDEL", KEYS[1], "") end

-- Returns the next token: a fence, a waiting request's rank in its line, or the token of a position. Tokens follow
-- the clock, which keeps them rising when Redis loses its data.
function context.next_token()
  context.last_token = math.max(context.last_token + 1, context.now_us)
  return context.last_token
end

-- Returns the milliseconds since a token was given out, divided among so many jobs.
function context.ms_since(token, jobs) return math.max(math.floor((context.now_us - token) / 1000 / jobs), 0) end

-- Counts this call as a commit, so that a Redis which later lacks it is known to have lost data.
-- `context.position` is the token of this call's position, which the caller has set.
function context.mark_call_as_last_commit()
  context.set("commit", context.position)
  context.set("commit_epoch", meta.epoch)
end

-- Returns when a lease of the caller's ends, if it is granted or renewed now.
function context.lease_end(lease)
  context.session_expires = math.max(context.session_expires, context.now + lease)
  return context.now + lease
end

-- Returns what a session must know of the namespace's data, for a call whose token is `position`. Rust reads it as
-- a `NamespaceSummary`.
function context.summary(position)
  local last_commit = { tonumber(meta.commit_epoch) or 0, tonumber(meta.commit) or 0 }
  return {
    { tonumber(meta.epoch), position }, last_commit, meta.has_state ~= false, meta.loss or "", meta.checkpointed_jobs or "",
  }
end

-- The value of a field in the text that the command INFO gives.
function context.info_field(info, field) return string.match(info, "\n" .. field .. ":([^\r]*)") end

-- The text of an error that `pcall` has caught. That of a Redis command is a table.
function context.error_text(failure) return tostring(type(failure) == "table" and failure.err or failure) end

-- Runs one owner's operation, and adds its answer to the reply. An error in it affects no other owner.
function context.answer(owner, operation, ...)
  local succeeded, answer = pcall(operation, ...)
  if not succeeded then answer = { is = "refused", error = context.error_text(answer) } end
  answer.owner = owner
  table.insert(context.answers, answer)
end

return context
