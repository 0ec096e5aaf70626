#!lua
-- KEYS: unread, tally. ARGV: the tally's time to live in seconds, hits, misses, then the contexts that were read.
for at = 4, #ARGV do
  redis.call('ZREM', KEYS[1], ARGV[at])
end
redis.call('HINCRBY', KEYS[2], 'hits', ARGV[2])
redis.call('HINCRBY', KEYS[2], 'misses', ARGV[3])
redis.call('EXPIRE', KEYS[2], ARGV[1])
