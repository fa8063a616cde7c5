-- Wakes the waiters of a lease that a plain DEL has ended. It is a script because a proxy may hang
-- up on a plain PUBLISH.
return wake(KEYS[1], true)
