-- As a script, the reply has one shape whatever the protocol and the client.
return redis.call('ZRANGE', KEYS[1], 0, -1, 'WITHSCORES')
