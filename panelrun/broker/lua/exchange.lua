-- A worker's one round trip: renew its lease, settle and finish stored jobs, report what the provider said, and claim
-- new jobs together with their rate slots and budget reservations.
-- Returns {epoch, 1 if the budget is open, live workers,
--   {client, ms of hold, ...}, {client, delay in microseconds, payload, ...}}.
local HORIZON, LEARNING_HORIZON = 0.25, 0.03 -- how far ahead a send may be booked; less while the pace is changing

if request.leaving then
  redis.call('ZREM', leases_key, request.worker)
else
  redis.call('ZADD', leases_key, now + request.lease, request.worker)
end
local workers = redis.call('ZCARD', leases_key)

local budget = standing_budget()
-- A worker that lost an answer from Redis cannot know what it holds, so it asks for a recount.
if budget and request.doubted then
  redis.call('HSET', budget_key, 'doubted', 1)
  budget = nil
end

local settled = budget and request.settled[budget.epoch]
if settled then
  delete_jobs(settled.ids)
  call_sliced(settled.ids, 'SREM', claimed_key)
  budget.reserved, budget.charged = budget.reserved - settled.reserved, budget.charged + settled.charged
  budget.jobs = budget.jobs - #settled.ids
  if settled.overrun then
    budget.overrun = 1
    redis.call('HSET', budget_key, 'overrun', 1)
  end
end

local holds, claims, claimed_ids = {}, {}, {}

local function can_afford(client, reserve)
  if budget.base + budget.charged + budget.reserved + budget.carried + reserve > tonumber(budget.cap) then
    redis.call('HSET', budget_key, 'needs:' .. client.model, reserve)
    return false
  end
  if budget['needs:' .. client.model] then
    budget['needs:' .. client.model] = nil
    redis.call('HDEL', budget_key, 'needs:' .. client.model)
  end
  return true
end

-- Takes jobs from the head of a client's queue, in growing handfuls, until a limit says no.
-- Returns how many, and whether it was the budget that said no.
local function claim(index, client, room, meters, horizon)
  local taken, handful, blocked, too_dear = 0, 16, false, false
  while not blocked and taken < room and next_free(meters) <= now + horizon do
    local wanted = math.min(handful, room - taken)
    local ids, keys = redis.call('ZRANGE', client.queue, taken, taken + wanted - 1), {}
    if #ids == 0 then break end
    for i, id in ipairs(ids) do keys[i] = JOB .. id end
    for i, payload in ipairs(redis.call('MGET', unpack(keys))) do
      local reserve, input, output = string.match(payload or '', '^{"a":%[(%d+),(%d+),(%d+),')
      if not reserve then redis.call('HSET', budget_key, 'doubted', 1) end
      local send_at = next_free(meters)
      blocked = not reserve or send_at > now + horizon
      too_dear = not blocked and not can_afford(client, tonumber(reserve))
      blocked = blocked or too_dear
      if blocked then break end
      charge_meters(meters, 1, tonumber(input), math.min(tonumber(output), client.report.most_output or math.huge))
      budget.reserved, taken = budget.reserved + reserve, taken + 1
      claimed_ids[#claimed_ids + 1] = ids[i]
      local last = #claims
      claims[last + 1], claims[last + 2], claims[last + 3] = index - 1, (send_at - now) * 1e6, payload
    end
    blocked, handful = blocked or #ids < wanted, math.min(handful * 4, 512)
  end
  if taken > 0 then redis.call('ZREMRANGEBYRANK', client.queue, 0, taken - 1) end
  return taken, too_dear
end

-- For the scheduler, which adds up the time that each model waits on each limit.
local function note_limit(client, limit)
  local field = 'limit:' .. client.model
  if not budget or budget[field] == limit then return end
  if limit then redis.call('HSET', budget_key, field, limit) else redis.call('HDEL', budget_key, field) end
end

local room, rooms, flying = request.room, request.endpoint_room, request.flying
for index, client in ipairs(request.clients) do
  local account, model, report = scope_of(client.account), scope_of(client.scope), client.report
  local learner = learner_of(model)
  if report.told then model.told = report.told end
  local meters = meters_of(client)
  charge_meters(meters, -report.unsent, report.extra_input, report.extra_output)
  learn(learner, report)
  set_flying(account, flying[client.account])
  set_flying(model, flying[client.scope])

  if learner.hold > now then
    model.free.learnt = nil
    holds[#holds + 1], holds[#holds + 2] = index - 1, (learner.hold - now) * 1000
    note_limit(client, 'hold')
  elseif budget and is_open(budget) then
    local rate, horizon = learnt_rate(learner, #meters > 0), HORIZON
    if rate then
      meters[#meters + 1] = {model.free, 'learnt', 1 / rate}
      if not learner.rate then horizon = LEARNING_HORIZON * workers end
    end
    horizon = math.min(horizon, HORIZON)
    local slots = math.min(free_slots(account, client.account_limits.concurrency),
      free_slots(model, client.model_limits.concurrency))
    local taken, too_dear = claim(index, client, math.min(room, rooms[client.account], slots), meters, horizon)
    local free_at, meter = next_free(meters)
    note_limit(client, too_dear and 'budget'
      or free_at > now + horizon and meter[2] == 'learnt' and not learner.rate and 'ramp'
      or free_at > now + horizon and table.concat({'rate', meter[2], meter[4] or 0}, ' ')
      or taken >= slots and 'concurrency' or taken >= math.min(room, rooms[client.account]) and 'workers' or nil)
    room, rooms[client.account] = room - taken, rooms[client.account] - taken
    flying[client.account], flying[client.scope] = flying[client.account] + taken, flying[client.scope] + taken
    set_flying(account, flying[client.account])
    set_flying(model, flying[client.scope])
  end
  if request.announce then redis.call('HSET', served_key, client.model, now) end
end
save_scopes()

if settled or #claimed_ids > 0 then
  local marks = {}
  for i, id in ipairs(claimed_ids) do marks[2 * i - 1], marks[2 * i] = IN_PROGRESS .. id, '1' end
  call_sliced(marks, 'MSET')
  call_sliced(claimed_ids, 'SADD', claimed_key)
  redis.call('HSET', budget_key, 'reserved', budget.reserved, 'charged', budget.charged, 'jobs', budget.jobs)
end
return {budget and budget.epoch or '', budget and is_open(budget) and 1 or 0, workers, holds, claims}
