-- KEYS: lease, hot copy, watch. ARGV: token, hot copy (empty for none), its time to live in seconds.
local owner, watched = owner_of(redis.call('GET', KEYS[1]))
if owner ~= ARGV[1] then
  return 0
end
redis.call('DEL', KEYS[1])
if ARGV[2] ~= '' and not watched and redis.call('EXISTS', KEYS[3]) == 0 then
  redis.call('HSET', KEYS[2], 'incarnation', incarnation, 'copy', ARGV[2])
  redis.call('EXPIRE', KEYS[2], ARGV[3])
end
return 1
