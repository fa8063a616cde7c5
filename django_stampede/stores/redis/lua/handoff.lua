-- Helpers for hand-offs. A script that includes them takes KEYS in threes: a value's key, its
-- lease, and its hand-off.
--
-- If a key is invalidated more often than it can be built, no build ever commits, and waiters in
-- other processes would starve. But a waiter may use the result of any run that began after its own
-- call did, even a revoked one. The hand-off carries that result to it.
--
-- It is a hash that no invalidation touches, and exists only while someone waits for such a run:
--   run:TOKEN   when that run's lease was granted, and when it lapses
--   value       the result of the finished run that began last
--   granted     when that run began
--   spacing, overlap_ends   while the key's runs may overlap: see claim.lua
-- built.lua keeps two fields of its own here, and keeps the hash for longer.

-- The ms for which a result waits to be fetched.
local HANDOFF_KEPT = 2000

local function keep_for(handoff, ms)
  if redis.call('PTTL', handoff) < ms then redis.call('PEXPIRE', handoff, int(ms)) end
end

-- Notes that someone waits for this run's result.
local function await_run(handoff, token, granted, lapses, left)
  redis.call('HSET', handoff, 'run:' .. token, int(granted) .. ' ' .. int(lapses))
  keep_for(handoff, left + HANDOFF_KEPT)
end

-- When the run began and when it lapses, or nil if nobody waits for it.
local function awaited_run(handoff, field)
  local granted, lapses = string.match(redis.call('HGET', handoff, field) or '', '(%d+) (%d+)')
  return granted and tonumber(granted), lapses and tonumber(lapses)
end

-- Leaves a run's result for its waiters, if it has any, and wakes them. `value` is nil if it
-- failed.
local function end_run(key, handoff, token, value)
  local granted = awaited_run(handoff, 'run:' .. token)
  if not granted then return end
  keep_for(handoff, HANDOFF_KEPT)
  allow_when_full(handoff)
  if value and granted >= tonumber(redis.call('HGET', handoff, 'granted') or 0) then
    redis.call('HSET', handoff, 'granted', int(granted), 'value', value)
  end
  redis.call('HDEL', handoff, 'run:' .. token)
  wake(key, true)
end
