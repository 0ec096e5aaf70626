#!lua
-- KEYS: chunks, watch. ARGV: a batch, how many batches are kept, and for how many seconds.
-- Returns 0 if the run is watched, as it may have been erased.
if redis.call('EXISTS', KEYS[2]) == 1 then
  return 0
end
local id = redis.call('XADD', KEYS[1], 'MAXLEN', ARGV[2], '*', 'batch', ARGV[1])
-- An id begins with the time in ms. A stream that is in use never expires, so its old batches are dropped here.
redis.call('XTRIM', KEYS[1], 'MINID', string.format('%.0f', string.match(id, '%d+') - 1000 * ARGV[3]))
redis.call('EXPIRE', KEYS[1], ARGV[3])
redis.call('PUBLISH', KEYS[1], '')
return 1
