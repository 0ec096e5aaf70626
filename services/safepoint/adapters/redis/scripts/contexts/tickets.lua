-- KEYS: guard and erased flag, for each customer. ARGV: a new token, the guard's time to live in seconds.
-- Returns each guard's fields, or none if the customer was erased. Stagings with no change between them share a token.
local guards = {}
for at = 1, #KEYS, 2 do
  local fields = {}
  if redis.call('EXISTS', KEYS[at + 1]) == 0 then
    redis.call('HSETNX', KEYS[at], 'token', ARGV[1])
    redis.call('EXPIRE', KEYS[at], ARGV[2])
    fields = redis.call('HGETALL', KEYS[at])
  end
  guards[#guards + 1] = fields
end
return guards
