#!lua flags=allow-oom
-- KEYS: leases. ARGV: the start of every owner's channel.
-- Returns, for each lease, 0 if there is none and otherwise 1; or its owner's id, where acquire.lua would return that.
-- include lease
-- include presence
local found, absent = {}, {}
for at, lease in ipairs(redis.call('MGET', unpack(KEYS))) do
  local token, is_current, _, owner = read_lease(lease)
  found[at] = token and 1 or 0
  if token and owner ~= '' and is_current and not in_doubt then
    if absent[owner] == nil then
      absent[owner] = is_absent(ARGV[1] .. owner) or false
    end
    found[at] = absent[owner] and owner or 1
  end
end
return found
