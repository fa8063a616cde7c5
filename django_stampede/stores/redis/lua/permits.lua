-- The permits of MAX_CONCURRENT_REBUILDS. Every call ends by granting the free ones.
--
-- KEYS: "opens", the time from which permits may be granted, and then three sorted sets of tokens.
-- "holders" is scored by when each permit lapses, and "queue" by rank and then by arrival. "known"
-- has the queued and the lately returned, scored by when to forget them.
-- ARGV: channel, the action ('ask', 'return' or 'renew'), the limit, lease ms, the pause after a
-- loss in ms, rank, the ms that the caller has waited so far, and then the tokens.
local unpack = unpack or table.unpack
local opens, holders, queue, known = unpack(KEYS)
local action, limit, lease = ARGV[2], tonumber(ARGV[3]), tonumber(ARGV[4])
local tokens, DAY, RETURNED_KEPT = {unpack(ARGV, 8)}, 86400000, 2000

redis.call('ZREM', holders, '')  -- a removal first, so that a full server takes the writes
local was_lost = redis.call('SET', opens, 0, 'NX')
redis.call('PEXPIRE', opens, DAY)
local now = clock(opens)
if not now then return redis.error_reply('ERR MAX_CONCURRENT_REBUILDS needs Redis 7 or later') end
-- Race: Redis is flushed or restarted while a holder still runs, and a newcomer asks before that
-- holder's next renewal. The newcomer would be let in over the limit. So after a loss, grant
-- nothing until the holders have had time to renew.
-- Test: test_runs_from_before_a_loss_still_count
if was_lost then redis.call('SET', opens, int(now + ARGV[5]), 'KEEPTTL') end

-- Drop the holders that stopped renewing, and the waiters that stopped asking.
redis.call('ZREMRANGEBYSCORE', holders, '-inf', int(now))
for _, token in ipairs(redis.call('ZRANGEBYSCORE', known, '-inf', int(now))) do
  redis.call('ZREM', queue, token)
  redis.call('ZREM', known, token)
end

for _, token in ipairs(tokens) do
  if action == 'return' then
    redis.call('ZREM', holders, token)
    redis.call('ZREM', queue, token)
    redis.call('ZADD', known, int(now + RETURNED_KEPT), token)
  elseif action == 'renew' then
    -- Race: the holder returns its permit while the renewer's call is on its way. That call would
    -- bring the permit back, and nobody would return it. So skip the lately returned.
    -- Test: test_a_late_renewal_does_not_bring_a_permit_back
    if not redis.call('ZSCORE', known, token) then
      redis.call('ZADD', holders, int(now + lease), token)
    end
  elseif redis.call('ZSCORE', holders, token) then
    redis.call('ZADD', holders, int(now + lease), token)
  else
    -- The rank is worth more than any time in ms, so a lower rank always goes first.
    redis.call('ZADD', queue, 'NX', int(ARGV[6] * 10000000000000 + now - ARGV[7]), token)
    redis.call('ZADD', known, int(now + lease), token)
  end
end

local closed_for = redis.call('GET', opens) - now
while closed_for <= 0 and redis.call('ZCARD', holders) < limit do
  local token = redis.call('ZPOPMIN', queue)[1]
  if not token then break end
  redis.call('ZREM', known, token)
  redis.call('ZADD', holders, int(now + lease), token)
  -- The caller learns of its own permit from the reply.
  if token ~= tokens[1] then redis.pcall('PUBLISH', ARGV[1], token) end
end
for i = 2, 4 do redis.call('PEXPIRE', KEYS[i], int(lease + RETURNED_KEPT)) end

-- Return 0 to a holder. Tell anyone else the most ms that it may wait before it asks again.
if redis.call('ZSCORE', holders, tokens[1]) then return 0 end
return closed_for > 0 and closed_for or math.ceil(lease / 3)
