#!lua
-- KEYS: guard, erased flag and context, for each customer. ARGV: a new token, the guard's time to live in seconds.
-- Returns each guard's fields, or none if the customer was erased. Stagings with no change between them share a token.
-- A token begins with the incarnation, as another one may have missed an invalidation.
-- include incarnation
local guards = {}
for at = 1, #KEYS, 3 do
  local fields = {}
  if redis.call('EXISTS', KEYS[at + 1]) == 0 then
    if string.sub(redis.call('HGET', KEYS[at], 'token') or '', 1, #incarnation) ~= incarnation then
      redis.call('DEL', KEYS[at + 2])
      redis.call('HSET', KEYS[at], 'token', incarnation .. ARGV[1])
    end
    redis.call('EXPIRE', KEYS[at], ARGV[2])
    fields = redis.call('HGETALL', KEYS[at])
  end
  guards[#guards + 1] = fields
end
return guards
