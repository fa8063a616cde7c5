-- Posts an invalidation's notice. ARGV: token, ms.
redis.call('DEL', KEYS[1])  -- a removal first, so that a full server takes the write
redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
return 0
