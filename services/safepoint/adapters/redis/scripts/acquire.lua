#!lua flags=allow-oom
-- KEYS: lease, hot copy, watch.
-- ARGV: token, lease time in ms, the token of a try whose reply was lost, and that of the caller's lease that is gone.
-- Returns 0 if another owns the lease, the hot copy if it was released cleanly, else DONE.
-- include lease
local owner, is_current = read_lease(redis.call('GET', KEYS[1]))
if owner and owner ~= ARGV[3] and (is_current or owner ~= ARGV[4]) then
  return 0
end
-- The copy proves a clean release, so it is deleted before the lease is granted.
local copy = redis.call('HMGET', KEYS[2], 'incarnation', 'copy')
redis.call('DEL', KEYS[2])
local watched = redis.call('EXISTS', KEYS[3]) == 1
redis.call('SET', KEYS[1], incarnation .. ARGV[1] .. (watched and WATCHED or ''), 'PX', ARGV[2])
if copy[1] == incarnation and not watched and not in_doubt then
  return copy[2]
end
return DONE
