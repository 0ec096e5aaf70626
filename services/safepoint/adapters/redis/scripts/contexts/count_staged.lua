#!lua
-- KEYS: unread, tally. ARGV: the contexts' time to live in ms, the tally's in seconds, then the contexts just staged.
-- Unread holds each context's key and expiry until someone reads it.
local expiry = redis.call('TIME')[1] + ARGV[1] / 1000
local replaced = 0
for at = 3, #ARGV do
  replaced = replaced + 1 - redis.call('ZADD', KEYS[1], expiry, ARGV[at])
end
redis.call('EXPIRE', KEYS[1], ARGV[2])
if replaced > 0 then
  redis.call('HINCRBY', KEYS[2], 'wasted', replaced)
  redis.call('EXPIRE', KEYS[2], ARGV[2])
end
