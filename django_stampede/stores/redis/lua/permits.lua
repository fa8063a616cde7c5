-- The permits of MAX_CONCURRENT_REBUILDS. Every call ends by granting the free ones.
--
-- KEYS: "opens", the time from which permits may be granted, and then three sorted sets of tokens.
-- "holders" is scored by when each permit lapses, and "queue" by rank and then by arrival. "known"
-- has the queued and the lately returned, scored by when to forget them.
-- ARGV: channel, the action ('ask', 'return' or 'renew'), the limit, lease ms, the pause after a
-- loss in ms, rank, the ms that the caller has waited so far, and then the tokens.
local unpack = table.unpack or unpack
local opens, holders, queue, known = unpack(KEYS)
local action, limit, lease = ARGV[2], tonumber(ARGV[3]), tonumber(ARGV[4])
local tokens, DAY, RETURNED_KEPT = {unpack(ARGV, 8)}, 86400000, 2000
local RANK, LOOKED_AT = 10000000000000, 256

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
    redis.call('ZADD', queue, 'NX', int(ARGV[6] * RANK + now - ARGV[7]), token)
    redis.call('ZADD', known, int(now + lease), token)
  end
end

-- A page's token ends in a name for its view. All other tokens count as one view, ''.
local function view_of(token) return string.match(token, '@(%x+)$') or '' end

-- The waiter who gets the next permit: by rank, then by how few its view holds, then by arrival.
local function next_waiter(is_last)
  local waiters = redis.call('ZRANGE', queue, 0, LOOKED_AT - 1, 'WITHSCORES')
  if #waiters == 0 then return end
  -- The caller is looked at wherever it stands, so that a long queue cannot hide a quick page.
  local own_score = redis.call('ZSCORE', queue, tokens[1])
  if own_score then
    table.insert(waiters, tokens[1])
    table.insert(waiters, own_score)
  end
  local held = {}
  for _, token in ipairs(redis.call('ZRANGE', holders, 0, -1)) do
    held[view_of(token)] = (held[view_of(token)] or 0) + 1
  end
  local best, best_place
  for i = 1, #waiters, 2 do
    local view = view_of(waiters[i])
    local count = held[view] or 0
    local place = math.floor(waiters[i + 1] / RANK) * RANK + count
    -- The last permit is kept for another view, which a running one may be waiting for.
    local is_barred = is_last and view ~= '' and count > 0
    if not is_barred and (not best or place < best_place) then
      best, best_place = waiters[i], place
    end
  end
  return best
end

local closed_for = redis.call('GET', opens) - now
while closed_for <= 0 and redis.call('ZCARD', holders) < limit do
  local token = next_waiter(redis.call('ZCARD', holders) == limit - 1)
  if not token then break end
  redis.call('ZREM', queue, token)
  redis.call('ZREM', known, token)
  redis.call('ZADD', holders, int(now + lease), token)
  -- The caller learns of its own permit from the reply.
  if token ~= tokens[1] then redis.pcall('PUBLISH', ARGV[1], token) end
end
for i = 2, 4 do redis.call('PEXPIRE', KEYS[i], int(lease + RETURNED_KEPT)) end

-- Return 0 to a holder. Tell anyone else the most ms that it may wait before it asks again.
if redis.call('ZSCORE', holders, tokens[1]) then return 0 end
return closed_for > 0 and closed_for or math.ceil(lease / 3)
