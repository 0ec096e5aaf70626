#!lua flags=allow-oom
-- KEYS: lease, hot copy, watch.
-- ARGV: token, lease time in ms, the token of a try whose reply was lost, that of the caller's lease that is gone,
-- the caller's id or '', the id of an owner that was found dead or '', and the start of every owner's channel.
-- If another owns the lease, returns 0; or that owner's id in a list, if its connection is closed.
-- Otherwise returns the hot copy if it was released cleanly, else DONE.
-- include lease
-- include presence
local token, is_current, _, owner = read_lease(redis.call('GET', KEYS[1]))
if token and token ~= ARGV[3] and (is_current or token ~= ARGV[4]) then
  -- After a failover or a move, the owner may be connected to another server.
  if owner == '' or not is_current or in_doubt or not is_absent(ARGV[7] .. owner) then
    return 0
  elseif owner ~= ARGV[6] then
    return {owner}
  end
end
-- The copy proves a clean release, so it is deleted before the lease is granted.
local copy = redis.call('HMGET', KEYS[2], 'incarnation', 'copy')
if copy[1] then
  redis.call('DEL', KEYS[2])
end
local watched = redis.call('EXISTS', KEYS[3]) == 1
local caller = ARGV[5] ~= '' and '@' .. ARGV[5] or ''
redis.call('SET', KEYS[1], incarnation .. ARGV[1] .. caller .. (watched and WATCHED or ''), 'PX', ARGV[2])
if copy[1] == incarnation and not watched and not in_doubt then
  return copy[2]
end
return DONE
