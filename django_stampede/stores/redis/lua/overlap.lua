-- Lets the runs of a key overlap for a while. See claim.lua.
-- ARGV: channel, the least ms between the starts of two runs, and for how many ms that holds.
local handoff = KEYS[3]
allow_when_full(handoff)
redis.call('HSET', handoff, 'spacing', ARGV[2])
keep_for(handoff, tonumber(ARGV[3]))
redis.call('HSET', handoff, 'overlap_ends', int((clock(handoff) or 0) + ARGV[3]))
return {1}
