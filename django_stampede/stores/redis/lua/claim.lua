-- Takes each key's lease, or says why not.
-- ARGV: channel, token, lease ms, grace ms, which recorded failures to obey, and the basis of a
-- failure to ignore. Then for each key: the fingerprint that the caller saw, and the age of its
-- call in ms, or '' if it takes no hand-off.
-- Returns for each key: the verdict, a time in ms, the failures in a row, and any details.
local CHANGED, WON, HELD, BLOCKED, HANDED = 0, 1, 2, 3, 4
local OVERLAPS, EXTRA, MAX_OVERLAPPING = 1, 2, 4
local token, obey, overrule = ARGV[2], ARGV[5], ARGV[6]

-- Whether a run began after the call did. Both times are cut to whole milliseconds, so it must be
-- later by more than one.
local function is_younger(granted, now, age)
  return granted and age and granted > now - age + 1
end

-- Returns the answer if a finished run's result will do for this caller. Otherwise returns nil, and
-- the ms left to a run under way whose result will do, if there is one.
local function offer(handoff, age)
  local now = age and clock(handoff)
  if not now then return end
  local granted, left = tonumber(redis.call('HGET', handoff, 'granted') or 0), nil
  if is_younger(granted, now, age) then
    return {HANDED, now - granted, 0, redis.call('HGET', handoff, 'value')}
  end
  for _, field in ipairs(redis.call('HKEYS', handoff)) do
    if string.sub(field, 1, 4) == 'run:' then
      local started, lapses = awaited_run(handoff, field)
      if lapses <= now then redis.call('HDEL', handoff, field)
      elseif is_younger(started, now, age) then left = lapses - now end
    end
  end
  return nil, left
end

-- A key that changes faster than it can be built leaves nothing usable, so a caller who came after a
-- run began would wait for that one and then for its own. For such a key, overlap.lua lets the next
-- run start early. Only one has the lease, and the extra ones just hand their results off. They
-- start evenly spaced, so that no caller waits long for the next.
--
-- Returns the present time and the spacing, or nil if this key's runs may not overlap.
local function overlap_of(handoff)
  local spacing, ends = unpack(redis.call('HMGET', handoff, 'spacing', 'overlap_ends'))
  local now = ends and clock(handoff)
  if now and now < tonumber(ends) then return now, tonumber(spacing) end
end

-- The ms until another run may start. `offer` has dropped those that lapsed.
local function pause_before_next(handoff, now, spacing)
  local count, newest, first_lapse = 0, 0, math.huge
  for _, field in ipairs(redis.call('HKEYS', handoff)) do
    if string.sub(field, 1, 4) == 'run:' then
      local started, lapses = awaited_run(handoff, field)
      count = count + 1
      newest = math.max(newest, started)
      first_lapse = math.min(first_lapse, lapses)
    end
  end
  -- The end of a run wakes the waiters.
  return count >= MAX_OVERLAPPING and first_lapse - now or newest + spacing - now
end

local function claim(key, lease, handoff, seen, age)
  local owner, grace, waited, blocks, message, basis, granted, failures = unpack(redis.call(
    'HMGET', lease, 'owner', 'grace', 'waited', 'blocks', 'error', 'basis', 'granted', 'failures'))
  failures = tonumber(failures or 0)
  local now, spacing
  if age and owner ~= token then now, spacing = overlap_of(handoff) end
  -- This caller has a run already if the claim is being sent a second time.
  if awaited_run(handoff, 'run:' .. token) and owner ~= token and now then
    return {WON, 0, failures, '', '', EXTRA}
  end
  local is_held = owner and owner ~= token and time_left(lease, grace) > 0
  if now and is_held then  -- so that all the key's runs are in one list
    local left = time_left(lease, grace)
    allow_when_full(handoff)
    await_run(handoff, owner, tonumber(granted or 0), now + left, left)
  end
  local handed, awaited_for = offer(handoff, owner ~= token and age)
  if handed then return handed end
  if current_fingerprint(key) ~= seen then return {CHANGED, 0, 0} end
  local left = time_left(lease, grace)
  -- A failing key is tried one at a time.
  local overlap = now and failures == 0 and OVERLAPS or 0
  if overlap == OVERLAPS then
    local pause = awaited_for or pause_before_next(handoff, now, spacing)
    if pause > 0 then return {HELD, pause, failures, '', '', OVERLAPS} end
    allow_when_full(handoff)
    await_run(handoff, token, now, now + ARGV[3], tonumber(ARGV[3]))
    if is_held then return {WON, 0, failures, '', '', EXTRA} end
  end
  if is_held then
    -- A refresh obeys the backoff, and does not wait. Any other caller does, and asks to be woken.
    if obey ~= 'backoff' then
      allow_when_full(lease)
      if not waited then redis.call('HSET', lease, 'waited', 1) end
      now = granted and clock(lease)
      if now and is_younger(tonumber(granted), now, age) then
        await_run(handoff, owner, tonumber(granted), now + left, left)
      end
    end
    return {HELD, left, failures}
  end
  -- A run whose result will do is still going, though its lease was revoked. Wait for it, as a new
  -- run would only end later.
  if awaited_for then return {HELD, awaited_for, failures} end
  -- The last run failed, and the pause after that is not over.
  if left > 0 and not owner and (obey == blocks or obey == 'backoff') and basis ~= overrule then
    return {BLOCKED, left, failures, message, basis}
  end
  allow_when_full(lease)
  redis.call('HSET', lease, 'owner', token, 'grace', ARGV[4])
  redis.call('PEXPIRE', lease, int(ARGV[3] + ARGV[4]))
  redis.call('HSET', lease, 'granted', int(clock(lease) or 0))
  return {WON, redis.call('PTTL', key), failures, '', '', overlap}
end

local answers = {}
for i = 1, #KEYS / 3 do
  local seen, age = ARGV[5 + 2 * i], tonumber(ARGV[6 + 2 * i])
  answers[i] = claim(KEYS[3 * i - 2], KEYS[3 * i - 1], KEYS[3 * i], seen, age)
end
return answers
