-- Writes each value if its lease is still the caller's, and ends the lease.
-- ARGV: channel, token. Then for each key: the fingerprint of the value to replace, whether that
-- value may have expired since, the new value, and its ttl.
-- Returns for each key: whether it was written, and whether another process was waiting.
local function commit(key, lease, replaces, may_have_expired, value, ttl)
  local fingerprint = current_fingerprint(key)
  if redis.call('HGET', lease, 'owner') ~= ARGV[2] then
    -- The lease was revoked or taken over. Or this commit is being sent a second time, and finds
    -- its own value.
    return {fingerprint == fingerprint_of(value) and 1 or 0, 0}
  end
  -- Plain django-redis and other clients change a value without revoking its lease. So also check
  -- that the value is the one that the build set out to replace.
  local written = 0
  if fingerprint == replaces or (fingerprint == '' and may_have_expired == '1') then
    store(key, value, ttl)
    written = 1
  end
  return {written, end_lease(key, lease)}
end

local answers = {}
for i = 1, #KEYS / 3 do
  local key, lease, handoff = unpack(KEYS, 3 * i - 2, 3 * i)
  local value, ttl = ARGV[4 * i + 1], ARGV[4 * i + 2]
  answers[i] = commit(key, lease, ARGV[4 * i - 1], ARGV[4 * i], value, ttl)
  if answers[i][1] == 1 and redis.call('HEXISTS', handoff, 'watched') == 1 then  -- see built.lua
    redis.call('HSET', handoff, 'built', fingerprint_of(value))
  end
  -- Hand the value off even if it was written, as a delete may come before the waiters read it. An
  -- empty value with a ttl means that there is nothing to hand off.
  end_run(key, handoff, ARGV[2], (value ~= '' or ttl == '0') and value or nil)
end
return answers
