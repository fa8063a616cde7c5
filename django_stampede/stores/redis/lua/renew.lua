-- Extends each lease that is still its holder's.
-- ARGV: channel. Then for each key: the token, the lease in ms and the grace in ms.
-- Returns 1 for each run that is still wanted, and otherwise 0.
local function renew(lease, handoff, token, length, grace)
  local renewed = 0
  if redis.call('HGET', lease, 'owner') == token then
    renewed = redis.call('PEXPIRE', lease, int(length + grace))
  end
  -- Even a revoked run is still wanted while someone waits for its hand-off.
  local granted = awaited_run(handoff, 'run:' .. token)
  if not granted then return renewed end
  allow_when_full(handoff)
  await_run(handoff, token, granted, clock(handoff) + length, tonumber(length))
  return 1
end

local answers = {}
for i = 1, #KEYS / 3 do
  answers[i] = renew(KEYS[3 * i - 1], KEYS[3 * i], unpack(ARGV, 3 * i - 1, 3 * i + 1))
end
return answers
