#!lua flags=allow-oom
-- KEYS: lease, hot copy, watch, chunks. ARGV: how long the watch lasts, in seconds.
-- The watch key covers leases that are yet to be granted. The present lease is flagged in its own value, so that a
-- server that evicts keys cannot lose the flag and keep the lease.
-- include lease
redis.call('SET', KEYS[3], 1, 'EX', ARGV[1])
redis.call('DEL', KEYS[2], KEYS[4])
local token, _, watched = read_lease(redis.call('GET', KEYS[1]))
if token and not watched then
  redis.call('APPEND', KEYS[1], WATCHED)
end
return DONE
