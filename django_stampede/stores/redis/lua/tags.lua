-- Reads and changes tags. Returns each one's generation, or '' if it has none.
--
-- A tag's key holds "<hard token><soft token> <pins> <slack>". It must last as long as any entry
-- with that tag. A build does not know its entry's ttl yet, so it pins the key for the longest that
-- a build may take. Slack is the part of the PTTL that only pins need. The last pin to go takes the
-- slack with it, so a tag expires with its longest-lived entry.
--
-- ARGV: the action, a time in ms or 'never', then for each key a generation and whether it was
-- pinned. The actions are:
--   pin      add a pin; a tag that does not exist gets the given generation
--   soften   replace the soft token with that of the given generation
--   settle   if the hard token is still the given one, unpin, and keep the key for the given time
local action, ttl = ARGV[1], tonumber(ARGV[2])

-- `needed` is the ms for which entries need the key, or nil for ever. `kept` includes the slack.
local function save(key, generation, pins, needed, kept)
  local text = string.format('%s %d %d', generation, pins, needed and kept - needed or 0)
  if not needed then redis.call('SET', key, text)
  elseif kept > 0 then redis.call('SET', key, text, 'PX', string.format('%d', kept))
  else redis.call('DEL', key) end
end

local function update(key, given, was_pinned)
  local generation, pins, slack = string.match(redis.call('GET', key) or '', '^(%x+) (%d+) (%d+)$')
  local left = generation and redis.call('PTTL', key) or 0
  local needed = left ~= -1 and math.max(left - (slack or 0), 0) or nil
  if action == 'pin' then
    generation = generation or given
    save(key, generation, (pins or 0) + 1, needed, math.max(left, ttl))
  elseif generation and action == 'soften' then
    redis.call('DEL', key)  -- a removal first, so that a full server takes the write
    save(key, string.sub(generation, 1, 16) .. string.sub(given, 17), pins, needed, left)
  elseif generation and string.sub(generation, 1, 16) == string.sub(given, 1, 16) then
    pins = math.max(pins - was_pinned, 0)
    needed = needed and ttl and math.max(needed, ttl)
    save(key, generation, pins, needed, needed and math.max(needed, pins > 0 and left or 0))
  end
  return generation or ''
end

local generations = {}
for i, key in ipairs(KEYS) do generations[i] = update(key, ARGV[1 + 2 * i], ARGV[2 + 2 * i]) end
return generations
