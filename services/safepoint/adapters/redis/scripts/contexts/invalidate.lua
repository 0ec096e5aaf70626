-- KEYS: guard and context, for each change. ARGV: partition and offset for each, then the guard's time to live.
-- The writer and the persister both report a change. The second must not drop what was staged after the first.
for at = 1, #KEYS, 2 do
  if tonumber(redis.call('HGET', KEYS[at], ARGV[at]) or -1) < tonumber(ARGV[at + 1]) then
    redis.call('DEL', KEYS[at + 1])
    redis.call('HDEL', KEYS[at], 'token')
    redis.call('HSET', KEYS[at], ARGV[at], ARGV[at + 1])
    redis.call('EXPIRE', KEYS[at], ARGV[#ARGV])
  end
end
