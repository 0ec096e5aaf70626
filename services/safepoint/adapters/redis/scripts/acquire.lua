-- KEYS: lease, hot copy, watch. ARGV: token, lease time in ms, the token of a try whose reply was lost.
-- Returns 0 if the run is held, the hot copy if it was released cleanly, else 1.
local holder = holder_of(redis.call('GET', KEYS[1]))
if holder and holder ~= ARGV[3] then
  return 0
end
-- The copy is the mark of a clean release, so it goes before the lease is granted.
local copy = redis.call('HMGET', KEYS[2], 'incarnation', 'copy')
redis.call('DEL', KEYS[2])
local watched = redis.call('EXISTS', KEYS[3]) == 1
redis.call('SET', KEYS[1], incarnation .. ARGV[1] .. (watched and WATCHED or ''), 'PX', ARGV[2])
if copy[1] == incarnation and not watched then
  return copy[2]
end
return 1
