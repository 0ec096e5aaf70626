-- KEYS: the contact's links, the customer's contacts and erased flag, for each link.
-- ARGV: time to live in seconds, then the customer's key (or none), the rest of the field and the value for each link.
local now = redis.call('TIME')[1]
for link = 1, #KEYS / 3 do
  local links, contacts = KEYS[3 * link - 2], KEYS[3 * link - 1]
  local customer, event = ARGV[3 * link - 1], ARGV[3 * link]
  if customer == '' or redis.call('EXISTS', KEYS[3 * link]) == 1 then
    redis.call('HSET', links, event, '')
  else
    redis.call('HSET', links, customer .. event, ARGV[3 * link + 1])
    -- Another link to the same contact may prolong this one, so it is listed for twice as long.
    redis.call('ZREMRANGEBYSCORE', contacts, 0, now - 2 * ARGV[1])
    redis.call('ZADD', contacts, now, links)
    redis.call('EXPIRE', contacts, 2 * ARGV[1])
  end
  redis.call('EXPIRE', links, ARGV[1])
end
