-- For a lease that a plain DEL has ended. A script, as a proxy may hang up on PUBLISH.
return wake(KEYS[1], true)
