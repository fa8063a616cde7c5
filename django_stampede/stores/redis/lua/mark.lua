-- For _probe_shards() in sender.py, which then counts how many of these keys it can find.
redis.call('DEL', KEYS[1])  -- a removal first, so that a full server takes the writes
for _, key in ipairs(KEYS) do redis.call('SET', key, '', 'PX', 10000) end
return 0
