#!lua flags=allow-oom
-- KEYS: erased flag, guard, context. ARGV: the flag's time to live in seconds.
-- include incarnation
redis.call('SET', KEYS[1], 1, 'EX', ARGV[1])
redis.call('DEL', KEYS[2], KEYS[3])
return DONE
