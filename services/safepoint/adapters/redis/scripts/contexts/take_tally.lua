#!lua flags=allow-oom
-- KEYS: unread, tally. Returns hits, misses and wasted stagings, and starts them again from zero.
local expired = redis.call('ZREMRANGEBYSCORE', KEYS[1], 0, redis.call('TIME')[1] - 1)
local tally = redis.call('HMGET', KEYS[2], 'hits', 'misses', 'wasted')
redis.call('DEL', KEYS[2])
return {tonumber(tally[1] or 0), tonumber(tally[2] or 0), (tally[3] or 0) + expired}
