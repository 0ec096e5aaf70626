#!lua flags=allow-oom
-- KEYS: the links of each contact. ARGV: the erased customer's key, which begins the field of each link to them.
for _, links in ipairs(KEYS) do
  for _, field in ipairs(redis.call('HKEYS', links)) do
    local customer, event = string.match(field, '^([^:]*)(.*)$')
    if customer == ARGV[1] then
      redis.call('HSET', links, event, '')  -- First, as a hash that is emptied loses its expiry.
      redis.call('HDEL', links, field)
    end
  end
end
