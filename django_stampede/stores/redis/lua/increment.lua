-- Adds to an integer. Returns the sum, or '' if there is no such key. It must not be sent twice.
-- ARGV: the amount, and whether to create the key.
if ARGV[2] ~= '1' and redis.call('EXISTS', KEYS[1]) == 0 then return '' end
redis.call('INCRBY', KEYS[1], ARGV[1])
-- Return it as text, because Lua's numbers are not exact past 2^53.
return redis.call('GET', KEYS[1])
