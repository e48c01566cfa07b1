-- Ends a request, whether it holds or waits; safe to repeat.
--   owner
-- Answers "released".
local function release(operation)
  local request = load(operation.owner)
  if request and request.token and is_holding(request) then
    let_go(request)
  elseif request then
    leave_lines(request)
    forget(request.owner)
  end
  return { is = "released" }
end
