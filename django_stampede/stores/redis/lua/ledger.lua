-- Records writes to tables, and returns the writes that the caller has not heard of. It is safe to
-- send twice.
--
-- A stamp is the server's time in microseconds, forced to increase. The epoch is a random name for
-- this ledger, which changes if its history is lost. The clock is a small key that changes whenever
-- a watched table is written, so that a hit need read nothing else.
--
-- KEYS: the clock, the ledger, and a spare key that is only used to read the time.
-- ARGV: a new epoch in case one is needed, the epoch and the stamp that the caller knows, how many
-- tables were written, those tables, and then the tables to watch.
--
-- The ledger is one sorted set, so that an eviction takes all of it or none. Its members are:
--   'w' .. table   scored with the stamp of the table's last write
--   'w' .. mark    the same for a mark, which is a table's name, a tab and more
--   'r' .. table   scored 0, if the table is watched
--   'e' .. epoch   scored -1
--   'i' .. run id  scored -2: the server process that the ledger was last seen on
--   'last'         scored with the last stamp that was given out
local clock_key, ledger, known, count = KEYS[1], KEYS[2], tonumber(ARGV[3]), tonumber(ARGV[4])

local function text(stamp) return string.format('%.0f', stamp) end

-- Read the time from a key that is made for the purpose. The removal comes first so that a full
-- server takes the writes. Where the time cannot be read, stamps simply count up.
redis.call('DEL', KEYS[3])
redis.call('SET', KEYS[3], '', 'PX', 60000)
local now = (clock(KEYS[3]) or 0) * 1000.0
redis.call('DEL', KEYS[3])

local last = tonumber(redis.call('ZSCORE', ledger, 'last') or '0')
local epoch = redis.call('ZRANGEBYSCORE', ledger, -1, -1)[1]
epoch = epoch and string.sub(epoch, 2)
-- Start a new ledger if there is none, or if the caller knows a later stamp than it has. That shows
-- that a restart or a failover has lost writes.
local has_moved = not epoch or (epoch == ARGV[2] and last < known)
-- Another server process may have loaded an older snapshot, and lost writes that the caller never
-- heard of. An ACL or a managed service may forbid INFO, so ask only where that logs no denial.
local is_known, is_allowed = pcall(function() return redis.acl_check_cmd('INFO', 'server') end)
local info = (not is_known or is_allowed) and redis.pcall('INFO', 'server')
local run = type(info) == 'string' and string.match(info, 'run_id:(%x+)')
local last_run = redis.call('ZRANGEBYSCORE', ledger, -2, -2)[1]
if run and last_run and last_run ~= 'i' .. run then has_moved = true end
local stamp = text(math.max(now, last + 1, known + 1))
if has_moved then
  epoch = ARGV[1]
  redis.call('DEL', ledger)
  -- 'w*' says that any table may just have been written.
  redis.call('ZADD', ledger, -1, 'e' .. epoch, stamp, 'w*')
end
redis.call('ZADD', ledger, stamp, 'last')
if run and (has_moved or not last_run) then redis.call('ZADD', ledger, -2, 'i' .. run) end

-- Only a watched table's marks are kept. If its last write had none, the mark '!' takes over that
-- write's stamp, which the table is about to lose.
local keeps_marks = {}
for i = 5, 4 + count do
  local name = string.match(ARGV[i], '^(.*)\t~$')
  if name and redis.call('ZSCORE', ledger, 'r' .. name) then
    keeps_marks[name] = true
    local written = redis.call('ZSCORE', ledger, 'w' .. name)
    if written and written ~= redis.call('ZSCORE', ledger, 'w' .. ARGV[i]) then
      redis.call('ZADD', ledger, written, 'w' .. name .. '\t!')
    end
  end
end

for i = 5, #ARGV do
  local marked = i < 5 + count and string.match(ARGV[i], '^(.-)\t')
  if marked then
    if keeps_marks[marked] then redis.call('ZADD', ledger, stamp, 'w' .. ARGV[i]) end
  elseif i < 5 + count then
    redis.call('ZADD', ledger, stamp, 'w' .. ARGV[i])
    if redis.call('ZSCORE', ledger, 'r' .. ARGV[i]) then has_moved = true end
  else
    redis.call('ZADD', ledger, 0, 'r' .. ARGV[i])
  end
end

local time = not has_moved and redis.call('GET', clock_key)
if not time then
  time = epoch .. stamp
  redis.call('SET', clock_key, time)
end
local since = epoch == ARGV[2] and ARGV[3] or '0'
return {epoch, stamp, time, redis.call('ZRANGEBYSCORE', ledger, '(' .. since, '+inf', 'WITHSCORES')}
