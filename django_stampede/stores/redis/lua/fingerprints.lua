-- Returns each key's fingerprint, or '' if there is no such key. The values stay on the server.
local answers = {}
for i, key in ipairs(KEYS) do
  local tail = redis.pcall('GETRANGE', key, -TAIL, -1)
  if type(tail) ~= 'string' then
    answers[i] = '+'  -- a set or a hash, which only has_key() can have seen
  elseif #tail == 0 then
    answers[i] = redis.call('EXISTS', key) == 1 and fingerprint_of(tail) or ''
  elseif #tail < TAIL or string.sub(tail, -4) == MAGIC then
    answers[i] = fingerprint_of(tail)
  else
    answers[i] = redis.sha1hex(redis.call('GET', key))
  end
end
return answers
