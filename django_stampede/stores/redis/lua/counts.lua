-- Adds to one sheet of statistics. If the sheet has too many labels, the rarer half is dropped.
-- KEYS: the sheet, a sorted set. ARGV: its ttl in ms, its most labels, then each count and its
-- label.
local sheet, limit = KEYS[1], tonumber(ARGV[2])
for i = 3, #ARGV, 2 do
  redis.call('ZINCRBY', sheet, ARGV[i], ARGV[i + 1])
end
redis.call('PEXPIRE', sheet, ARGV[1])
if redis.call('ZCARD', sheet) > limit then
  redis.call('ZREMRANGEBYRANK', sheet, 0, -1 - math.floor(limit / 2))
end
return 0
