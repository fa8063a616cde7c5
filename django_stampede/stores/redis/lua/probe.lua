-- Returns a key's PTTL, for has_key() and the like. The value may be large, so it is added only if
-- the caller needs it to tell whether the entry is valid: that is, if its trailer lists tags, or
-- has a format version other than 1.
local ttl, tail = redis.call('PTTL', KEYS[1]), redis.pcall('GETRANGE', KEYS[1], -15, -1)
if type(tail) == 'string' and string.sub(tail, -4) == '\245Stp'
    and (string.sub(tail, 1, 2) ~= '\0\0' or string.byte(tail, 7) ~= 1) then
  return {ttl, redis.call('GET', KEYS[1])}
end
return {ttl}
