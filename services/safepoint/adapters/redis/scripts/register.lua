#!lua flags=allow-oom
-- KEYS: owners. ARGV: the caller's id, its channel, its lease time in ms, and the seconds that the register lasts.
-- Returns 0 if this server has no subscription of the caller's, else 1.
-- include owners
local absent = is_absent(ARGV[2])
note_owner(ARGV[1], now + ARGV[3], CONNECTED, absent == false and incarnation or '-')
redis.call('EXPIRE', KEYS[1], ARGV[4])
return absent and 0 or 1
