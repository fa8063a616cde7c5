-- Writes or removes values, and revokes their leases. Returns how many it wrote or removed.
-- KEYS: each value's key, followed by its lease. A single key may come without its lease, if the
-- caller has revoked that already.
-- ARGV: channel, ttl, a condition, then a value for each key. The condition is 'always', 'absent',
-- 'present' or a fingerprint. With 'untouched' as the ttl, it only revokes the leases.
local condition = ARGV[3]
local written = 0
for i = 1, #ARGV - 3 do
  local key = KEYS[2 * i - 1]
  local applies = condition == 'always'
  if condition == 'absent' or condition == 'present' then
    applies = (redis.call('EXISTS', key) == 1) == (condition == 'present')
  elseif not applies then
    applies = current_fingerprint(key) == condition
  end
  if applies then
    if ARGV[2] ~= 'untouched' then written = written + store(key, ARGV[3 + i], ARGV[2]) end
    if KEYS[2 * i] then end_lease(key, KEYS[2 * i]) end
  end
end
return written
