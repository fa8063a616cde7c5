-- Reads one sheet of statistics. From a script, the reply has the same shape in RESP2 and RESP3.
return redis.call('ZRANGE', KEYS[1], 0, -1, 'WITHSCORES')
