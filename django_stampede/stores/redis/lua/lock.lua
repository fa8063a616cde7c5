-- Named locks. A lock is its holder's token under the caller's key, as redis-py's is.
-- ARGV: channel, action, token, and a time in ms, where 0 is no expiry. Returns 1 if it worked.
-- The actions are 'take', 'take_unique', 'release', 'force' (release it whoever holds it), 'extend'
-- (add to the time left) and 'reset' (replace the time left).
local key, action, token, ttl = KEYS[1], ARGV[2], ARGV[3], ARGV[4]
local holder = redis.call('GET', key)

if action == 'take' or action == 'take_unique' then
  -- No other attempt has a unique token. If it is there, this command was sent twice.
  if holder then return (action == 'take_unique' and holder == token) and 1 or 0 end
  if ttl == '0' then redis.call('SET', key, token) else redis.call('SET', key, token, 'PX', ttl) end
  return 1
end
if not holder or (holder ~= token and action ~= 'force') then return 0 end
if action == 'release' or action == 'force' then
  redis.call('DEL', key)
  redis.pcall('PUBLISH', ARGV[1], key)
  return 1
end
local left = redis.call('PTTL', key)
if left < 0 then return 0 end
if action == 'extend' then ttl = string.format('%d', ttl + left) end
if tonumber(ttl) > 0 then redis.call('PEXPIRE', key, ttl) end
return 1
