#!lua flags=allow-oom
-- KEYS: guard and context, for each change. ARGV: the guard's time to live, then partition and offset for each.
-- The writer and the persister both report a change. The second must not drop what was staged after the first.
-- include incarnation
for at = 1, #KEYS, 2 do
  if tonumber(redis.call('HGET', KEYS[at], ARGV[at + 1]) or -1) < tonumber(ARGV[at + 2]) then
    redis.call('DEL', KEYS[at + 1])
    redis.call('HDEL', KEYS[at], 'token')
    redis.call('HSET', KEYS[at], ARGV[at + 1], ARGV[at + 2])
    redis.call('EXPIRE', KEYS[at], ARGV[1])
  end
end
return DONE
