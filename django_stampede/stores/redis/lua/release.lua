-- Ends the caller's leases without writing a value.
-- ARGV: channel, token, and why: 'done', 'queued' for a permit, or 'failed'. After 'failed' come
-- the message, error_ttl, the basis, the first and the longest backoff, how long to remember the
-- failure after its backoff, how long it counts if there is no value, and as how many it counts.
-- Times are in ms.
-- Returns for each key: whether the lease was still the caller's, and whether anyone was waiting.

-- Records a failure under the lease's key. An error_ttl stops every caller for that long. Without
-- one, refreshes back off, for twice as long after each failure in a row.
local function record(key, lease, failures)
  local error_ttl, _, first, longest, memory, counts_for = unpack(ARGV, 5, 10)
  local blocks, pause = 'error_ttl', tonumber(error_ttl)
  local kept = pause
  if pause == 0 then
    -- A backoff matters only while there is a stale value to refresh.
    blocks = 'backoff'
    pause = math.floor(math.min(first * 2 ^ math.min(failures - 1, 20), tonumber(longest)))
    local value_left = redis.call('PTTL', key)
    kept = pause + memory
    if value_left ~= -1 then kept = math.max(math.min(kept, value_left), tonumber(counts_for)) end
  end
  if kept > 0 then
    redis.call('HSET', lease, 'blocks', blocks, 'error', ARGV[4], 'basis', ARGV[6],
      'failures', int(failures), 'grace', int(math.max(kept - pause, 0)))
    redis.call('PEXPIRE', lease, int(kept))
  end
end

local function release(key, lease)
  local owner, waited, failures = unpack(redis.call('HMGET', lease, 'owner', 'waited', 'failures'))
  if owner ~= ARGV[2] then return {0, 0} end
  redis.call('DEL', lease)
  if ARGV[3] == 'failed' then
    record(key, lease, (failures or 0) + ARGV[11])
  elseif ARGV[3] == 'queued' and failures then
    -- Nothing ran, so keep the count of earlier failures.
    redis.call('HSET', lease, 'failures', failures)
    redis.call('PEXPIRE', lease, 60000)
  end
  return {1, wake(key, waited)}
end

local answers = {}
for i = 1, #KEYS / 3 do
  local key, lease, handoff = unpack(KEYS, 3 * i - 2, 3 * i)
  answers[i] = release(key, lease)
  end_run(key, handoff, ARGV[2], nil)
end
return answers
