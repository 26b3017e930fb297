-- Rate limits. For each limited quantity a scope (an account or a model) keeps the time at which it is next free, and
-- each call moves that time on by its share of a minute. Calls are thus spread evenly, whichever worker sends them.
local HEADROOM = 0.99 -- the provider's clock and ours differ a little
local SCOPE_TTL = 900
local KEPT_REFUND_S, KEPT_REFUNDS = 1, 10 -- more would be spent in a burst
local QUANTITIES = {'rpm', 'tpm', 'input_tpm', 'output_tpm'}

local scopes = {}

local function scope_of(key)
  if not scopes[key] then
    local state = redis.call('GET', key)
    scopes[key] = state and cmsgpack.unpack(state) or {free = {}, flying = {}, told = {}}
  end
  return scopes[key]
end

local function save_scopes()
  for key, scope in pairs(scopes) do redis.call('SET', key, cmsgpack.pack(scope), 'EX', SCOPE_TTL) end
end

local function amount_of(quantity, calls, input, output)
  if quantity == 'tpm' then return input + output end
  return quantity == 'input_tpm' and input or quantity == 'output_tpm' and output or calls
end

-- The meters that apply to a client. A limit that the provider announces counts where the study declares none.
local function meters_of(client)
  local meters, account, model = {}, scope_of(client.account), scope_of(client.scope)
  local function add(scope, quantity, per_minute)
    if per_minute then meters[#meters + 1] = {scope.free, quantity, 60 / (per_minute * HEADROOM), per_minute} end
  end
  for _, quantity in ipairs(QUANTITIES) do
    local of_account, of_model, told = client.account_limits[quantity], client.model_limits[quantity], model.told[quantity]
    add(account, quantity, of_account)
    add(model, quantity, of_model and math.min(of_model, told or of_model) or told)
  end
  return meters
end

-- Also the meter that is last to be free, if any is not free now.
local function next_free(meters)
  local time, last = now, nil
  for _, meter in ipairs(meters) do
    local free = meter[1][meter[2]] or 0
    if free > time then time, last = free, meter end
  end
  return time, last
end

-- Amounts are negative when calls turn out to have used less than they were charged. What such a refund cannot take
-- off the time still to wait is kept, and pays for the next calls.
local function charge_meters(meters, calls, input, output)
  for _, meter in ipairs(meters) do
    local free, quantity = meter[1], meter[2]
    local seconds = amount_of(quantity, calls, input, output) * meter[3]
    if seconds ~= 0 then
      local kept_key = quantity .. ':kept'
      local kept = free[kept_key] or 0
      local wait = math.max((free[quantity] or 0) - now, 0) + seconds - kept
      local most_kept = math.max(kept, KEPT_REFUND_S - KEPT_REFUNDS * seconds)
      free[quantity], free[kept_key] = now + math.max(wait, 0), wait < 0 and math.min(-wait, most_kept) or nil
    end
  end
end

-- Workers state their calls in flight outright, with an expiry, so a dead worker's slots free themselves.
local function set_flying(scope, count)
  scope.flying[request.process] = count > 0 and {count, now + request.lease} or nil
end

local function free_slots(scope, limit)
  if not limit then return math.huge end
  for process, entry in pairs(scope.flying) do
    if entry[2] < now then scope.flying[process] = nil else limit = limit - entry[1] end
  end
  return limit
end
