#!lua
-- KEYS: the customer's contacts and erased flag, for each link.
-- ARGV: a link's time to live in seconds, then the key of the contact's links for each.
-- Returns 1 for each whose customer was erased, else 0.
local now = redis.call('TIME')[1]
local erased = {}
for link = 1, #KEYS / 2 do
  local contacts = KEYS[2 * link - 1]
  erased[link] = redis.call('EXISTS', KEYS[2 * link])
  if erased[link] == 0 then
    -- Another link to the same contact may prolong this one, so it is listed for twice as long.
    redis.call('ZREMRANGEBYSCORE', contacts, 0, now - 2 * ARGV[1])
    redis.call('ZADD', contacts, now, ARGV[link + 1])
    redis.call('EXPIRE', contacts, 2 * ARGV[1])
  end
end
return erased
