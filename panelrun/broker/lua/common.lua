-- Shared by every script. ARGV[1] is the request, as JSON. Times are Redis's own, in seconds.
local request = cjson.decode(ARGV[1])
local clock = redis.call('TIME')
local now = clock[1] + clock[2] / 1e6

local JOB, IN_PROGRESS = 'arq:job:', 'arq:in-progress:'
local budget_key, leases_key = request.prefix .. 'budget', request.prefix .. 'leases'
local claimed_key, served_key = request.prefix .. 'claimed', request.prefix .. 'served'
local witness_key = request.prefix .. 'witness'

local function read_hash(key)
  local flat, hash = redis.call('HGETALL', key), {}
  for i = 1, #flat, 2 do hash[flat[i]] = flat[i + 1] end
  return hash
end

-- Lua's stack is small, so long argument lists go in slices. The slice is even, to keep pairs together.
local function call_sliced(list, ...)
  for first = 1, #list, 2000 do
    local command = {...}
    for i = first, math.min(first + 1999, #list) do command[#command + 1] = list[i] end
    redis.call(unpack(command))
  end
end

local function delete_jobs(ids)
  local keys = {}
  for i, id in ipairs(ids) do keys[2 * i - 1], keys[2 * i] = JOB .. id, IN_PROGRESS .. id end
  call_sliced(keys, 'DEL')
end

-- The budget, or nil if its figures cannot be trusted until the scheduler has recounted storage. Only in the server
-- process that began the epoch is the witness `raw`: see begin_epoch.lua.
local function standing_budget()
  local budget = read_hash(budget_key)
  if budget.token ~= request.token or budget.doubted then return nil end
  if redis.call('OBJECT', 'ENCODING', witness_key) == 'raw' then return budget end
end

local function is_open(budget)
  return tonumber(budget.open_until) > now and not budget.overrun
end
