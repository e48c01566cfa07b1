-- Extends a live request, whether it holds or waits; safe to repeat.
--   owner, waiting (the caller has not seen a grant)
-- Answers "held", or "lost". A caller that is waiting gets any answer of `acquire` instead of "held":
-- this is how it learns of a grant whose notice was lost, and how it gets past a dead holder.
local function renew(operation)
  local request = load(operation.owner)
  if not request then return { is = "lost" } end
  if request.token and not is_holding(request) then
    forget(request.owner)
    return { is = "lost" }
  end

  -- An optimistic request locks no key, so the state that it reads again may be newer than its token.
  if operation.waiting and request.token and request.optimistic then request.token = next_token() end
  extend(request)
  save(request)
  if not request.token then
    join_lines(request)
    return consider(request)
  end
  hold(request)
  return operation.waiting and granted(request) or { is = "held" }
end
