-- Set a batch's worst case aside, if it fits under the cap.
local budget = standing_budget()
if not budget or budget.epoch ~= request.epoch or not is_open(budget) then return 0 end
if budget.base + budget.carried + budget.charged + budget.reserved + request.amount > tonumber(budget.cap) then
  return 0
end
redis.call('HINCRBY', budget_key, 'base', request.amount)
return 1
