#!lua flags=allow-oom
-- KEYS: lease, hot copy, watch. ARGV: token, hot copy (empty for none), its time to live in seconds, and how much
-- memory Redis may be using with it: in per cent of maxmemory, and in bytes for a server that has none.
-- include lease
local function has_room()
  local memory = ask('INFO', 'memory')
  local limit = tonumber(string.match(memory, '\nmaxmemory:(%d+)') or 0)
  local used = tonumber(string.match(memory, '\nused_memory:(%d+)') or 0)
  return used + #ARGV[2] <= (limit > 0 and limit * ARGV[4] / 100 or tonumber(ARGV[5]))
end

local token, is_current, watched = read_lease(redis.call('GET', KEYS[1]))
if token ~= ARGV[1] then
  return 0
end
redis.call('DEL', KEYS[1])
local is_trusted = is_current and not in_doubt and not watched
if ARGV[2] ~= '' and is_trusted and redis.call('EXISTS', KEYS[3]) == 0 and has_room() then
  redis.call('HSET', KEYS[2], 'incarnation', incarnation, 'copy', ARGV[2])
  redis.call('EXPIRE', KEYS[2], ARGV[3])
end
return 1
