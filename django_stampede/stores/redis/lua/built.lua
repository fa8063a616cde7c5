-- For a delete that is repeated when its transaction commits. The repeat must remove what a build
-- stored meanwhile, and leave what set() or add() did. Their bytes may look alike, so commit.lua
-- notes each build's fingerprint in the hand-off, while that has the field 'watched'.
-- ARGV: channel, and 'watch' with the ms for which to do so, or 'remove'.
local answers = {}
for i = 1, #KEYS / 3 do
  local key, lease, handoff = unpack(KEYS, 3 * i - 2, 3 * i)
  answers[i] = 0
  if ARGV[2] == 'watch' then
    allow_when_full(handoff)
    redis.call('HSET', handoff, 'watched', 1)
    keep_for(handoff, tonumber(ARGV[3]))
  else
    local is_string, fingerprint = pcall(current_fingerprint, key)
    local built = redis.call('HGET', handoff, 'built')
    if is_string and (string.sub(fingerprint, -4) == MAGIC or fingerprint == built) then
      redis.call('DEL', key)
    end
    end_lease(key, lease)
  end
end
return answers
