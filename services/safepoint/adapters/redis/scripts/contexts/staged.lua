#!lua flags=allow-oom
-- KEYS: guard, context. Returns the context, if this incarnation staged it.
-- include incarnation
if not in_doubt and string.sub(redis.call('HGET', KEYS[1], 'token') or '', 1, #incarnation) == incarnation then
  return redis.call('GET', KEYS[2])
end
