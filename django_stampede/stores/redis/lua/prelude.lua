-- Helpers for the scripts that handle values and their leases. All of those take the wake-up
-- channel as ARGV[1].
--
-- A lease is a hash beside its value. While a build runs, its fields are:
--   owner     the holder's token
--   granted   the server's time of the claim
--   waited    set if another process wants a wake-up
--   grace     the ms by which the key outlives the lease
-- After a failure it has no owner, and holds what release.lua records.

-- An entry ends in MAGIC, and its last TAIL bytes differ for each write.
local MAGIC, TAIL = '\245Stp', 40
local unpack = table.unpack or unpack

-- A short name for exactly these bytes. It must agree with fingerprint_of() in core/entry.py.
local function fingerprint_of(bytes)
  if string.sub(bytes, -4) == MAGIC then return string.sub(bytes, -TAIL) end
  return redis.sha1hex(bytes)
end

-- The fingerprint of what the key holds, or '' if nothing. Of an entry it reads only the tail.
local function current_fingerprint(key)
  local value = redis.call('GETRANGE', key, -TAIL, -1)
  if string.sub(value, -4) ~= MAGIC then value = redis.call('GET', key) end
  return value and fingerprint_of(value) or ''
end

-- Writes a value. The ttl is in ms, or 'never', 'keep', or '0' to remove the key. Returns 0 if there
-- was nothing to remove.
local function store(key, value, ttl)
  if ttl == '0' then return redis.call('DEL', key) end
  if ttl == 'never' then redis.call('SET', key, value)
  elseif ttl == 'keep' then redis.call('SET', key, value, 'KEEPTTL')
  else redis.call('SET', key, value, 'PX', ttl) end
  return 1
end

-- Wakes the key's waiters, if there are any, and returns 1 if so. It uses pcall because an ACL may
-- forbid the channel, and waiters also check for themselves.
local function wake(key, waited)
  if not waited then return 0 end
  redis.pcall('PUBLISH', ARGV[1], key)
  return 1
end

-- Removes the lease, whoever holds it, and with it any record of a failure.
local function end_lease(key, lease)
  local state = redis.call('HMGET', lease, 'grace', 'waited')
  if state[1] then redis.call('DEL', lease) end
  return wake(key, state[2])
end

-- The ms until the lease, or the pause after a failure, is over. The key itself lasts `grace`
-- longer: a holder whose lease has lapsed may still commit if nobody has taken or revoked it.
local function time_left(lease, grace)
  return grace and redis.call('PTTL', lease) - grace or 0
end

-- Lets the script write on a server that is out of memory. Such a server refuses only a script's
-- first write, and never a removal, so remove a field that does not exist. Leases are small, and
-- the database needs them most when the cache is full.
local function allow_when_full(lease)
  redis.call('HDEL', lease, '')
end
