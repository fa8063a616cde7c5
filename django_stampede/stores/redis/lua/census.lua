-- Notes that a process is alive, and returns how many are.
-- KEYS: a sorted set of processes, each scored by when it is forgotten.
-- ARGV: the process's token, and for how many ms it counts.
local processes = KEYS[1]
redis.call('ZREM', processes, '')  -- a removal first, so that a full server takes the writes
redis.call('ZADD', processes, 0, ARGV[1])
redis.call('PEXPIRE', processes, ARGV[2])
local now = clock(processes) or 0
redis.call('ZADD', processes, int(now + ARGV[2]), ARGV[1])
redis.call('ZREMRANGEBYSCORE', processes, '-inf', int(now))
return redis.call('ZCARD', processes)
