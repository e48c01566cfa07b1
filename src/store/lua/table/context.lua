-- What every file needs of the call that it runs in: names, the clock, tokens and the reply.

local clock = redis.call("TIME")

local context = {
  prefix = string.sub(KEYS[1], 1, -#"meta" - 1),
  session = ARGV[2],
  now_us = clock[1] * 1000000 + clock[2],
  last_token = 0,
  -- True while Redis is out of memory.
  full = false,
  -- The latest expiry that this call has given to a request of its session.
  session_expires = 0,
  -- The lines that may be able to move, by key. One can stand here more than once.
  changed = {},
  answers = {},
  -- By session: what became of its waiting requests.
  notices = {},
}
context.now = math.floor(context.now_us / 1000)
context.session_key = context.prefix .. "session:" .. context.session

-- Lua's own conversion keeps only 14 digits.
function context.integer(number) return string.format("%d", number) end

-- Tickets and fencing tokens. Following the clock keeps them rising when Redis loses its data.
function context.next_token()
  context.last_token = math.max(context.last_token + 1, context.now_us)
  return context.last_token
end

-- When a lease of the caller's ends, if it is granted or renewed now.
function context.lease_end(lease)
  context.session_expires = math.max(context.session_expires, context.now + lease)
  return context.now + lease
end

-- For keys whose members carry their own expiry. It adds a second, so that most calls change nothing.
-- Returns the key's new expiry, if it has one.
function context.keep_until(key, expires)
  if redis.call("PEXPIRETIME", key) >= expires then return nil end
  redis.call("PEXPIREAT", key, context.integer(expires + 1000))
  return expires + 1000
end

-- Answers one owner's operation. An error in it is that owner's alone.
function context.answer(owner, operation, ...)
  local succeeded, answer = pcall(operation, ...)
  if not succeeded then answer = { is = "refused", error = tostring(type(answer) == "table" and answer.err or answer) } end
  answer.owner = owner
  table.insert(context.answers, answer)
end

return context
