-- KEYS: a value's key and its lease. ARGV: channel, and whether the caller wants a wake-up.
-- Returns the value's PTTL, the ms that the lease has left, the last failure's message, and
-- whether another process waits for the lease.
local owner, grace, message = unpack(redis.call('HMGET', KEYS[2], 'owner', 'grace', 'error'))
local held_for = owner and math.max(time_left(KEYS[2], grace), 0) or 0
if held_for > 0 and ARGV[2] == '1' then redis.pcall('HSET', KEYS[2], 'waited', 1) end
return {redis.call('PTTL', KEYS[1]), held_for, message or '', redis.call('HEXISTS', KEYS[2], 'waited')}
