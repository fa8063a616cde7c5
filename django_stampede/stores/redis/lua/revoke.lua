-- Revokes leases without naming their values as KEYS, which works while their slot migrates.
-- KEYS: the leases. ARGV: channel, then the key of each one's value.
for i, lease in ipairs(KEYS) do end_lease(ARGV[1 + i], lease) end
return 0
