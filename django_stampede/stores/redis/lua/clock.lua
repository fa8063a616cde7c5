-- The server's time in ms, worked out from a key that expires, as many ACLs forbid TIME. It is nil
-- if the key has no expiry, or the server is older than Redis 7.
local function clock(key)
  local at = redis.pcall('PEXPIRETIME', key)
  return type(at) == 'number' and at > 0 and at - redis.call('PTTL', key) or nil
end

-- A number as whole digits. Lua would write a large one with an exponent, which Redis refuses.
local function int(number) return string.format('%d', number) end
