-- KEYS: a sorted set. ARGV: its lifetime in ms, its most members, then each count with its label.
local sheet, limit = KEYS[1], tonumber(ARGV[2])
for i = 3, #ARGV, 2 do
  redis.call('ZINCRBY', sheet, ARGV[i], ARGV[i + 1])
end
redis.call('PEXPIRE', sheet, ARGV[1])
if redis.call('ZCARD', sheet) > limit then
  redis.call('ZREMRANGEBYRANK', sheet, 0, -1 - math.floor(limit / 2))
end
return 0
