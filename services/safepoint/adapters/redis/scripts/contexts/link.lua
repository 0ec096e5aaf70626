#!lua
-- KEYS: the contact's links, for each link. ARGV: time to live in seconds, then for each link the customer's key (or
-- none), the rest of the field, the value, and 1 if the customer was erased.
for link, links in ipairs(KEYS) do
  local customer, event, value, erased = unpack(ARGV, 4 * link - 2, 4 * link + 1)
  if customer == '' then
    redis.call('HSET', links, event, '')
  elseif erased == '1' then
    redis.call('HSET', links, event, '')
    redis.call('HDEL', links, customer .. event)
  else
    redis.call('HSET', links, customer .. event, value)
  end
  redis.call('EXPIRE', links, ARGV[1])
end
