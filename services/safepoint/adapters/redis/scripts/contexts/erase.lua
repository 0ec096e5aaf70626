-- KEYS: erased flag, guard, context, the customer's contacts, unread.
-- ARGV: the flag's time to live in seconds, and the customer's key, which begins the field of each link to them.
redis.call('SET', KEYS[1], 1, 'EX', ARGV[1])
for _, links in ipairs(redis.call('ZRANGE', KEYS[4], 0, -1)) do
  for _, field in ipairs(redis.call('HKEYS', links)) do
    local customer, event = string.match(field, '^([^:]*)(.*)$')
    if customer == ARGV[2] then
      redis.call('HSET', links, event, '')  -- First, as a hash that is emptied loses its expiry.
      redis.call('HDEL', links, field)
    end
  end
end
redis.call('DEL', KEYS[2], KEYS[3], KEYS[4])
redis.call('ZREM', KEYS[5], KEYS[3])
