-- Says in the ledger that any table may just have been written, unless it has lately said so.
-- KEYS: as for ledger.lua, which describes the ledger. ARGV: how many microseconds count as lately.
local clock_key, ledger = KEYS[1], KEYS[2]
local epoch = redis.call('ZRANGEBYSCORE', ledger, -1, -1)[1]
if not epoch then return 0 end  -- a new ledger outdates everything by itself

redis.call('DEL', KEYS[3])
redis.call('SET', KEYS[3], '', 'PX', 60000)
local now = (clock(KEYS[3]) or 0) * 1000.0
redis.call('DEL', KEYS[3])

if now > 0 and tonumber(redis.call('ZSCORE', ledger, 'w*') or 0) > now - ARGV[1] then return 0 end
local stamp = string.format('%.0f', math.max(now, redis.call('ZSCORE', ledger, 'last') + 1))
redis.call('ZADD', ledger, stamp, 'w*', stamp, 'last')
redis.call('SET', clock_key, string.sub(epoch, 2) .. stamp)
return 1
