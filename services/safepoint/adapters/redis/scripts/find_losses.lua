#!lua flags=allow-oom
-- KEYS: owners, and what was last found. ARGV: the start of every owner's channel, a random name for a new register,
-- the ms of absence that make a death, the least ms between two readings of the register, and the seconds that it lasts.
-- Returns a name that changes when leases may have been lost or voided, how many owners have died or gone silent under
-- that name, and the ids of the dead.
-- include owners
local found = redis.call('HMGET', KEYS[2], 'name', 'losses', 'dead', 'at')
local name, losses, dead = found[1] or ARGV[2], tonumber(found[2] or 0), found[3] or ''

-- Callers share one reading, so that many hosts cost Redis little more than one.
if math.abs(now - (found[4] or 0)) >= tonumber(ARGV[4]) then
  local owners, ids = redis.call('HGETALL', KEYS[1]), {}
  for at = 1, #owners, 2 do
    local owner = owners[at]
    local ends, absent_since, seen_by = string.match(owners[at + 1], '(%S+) (%S+) (%S+)')
    ends, absent_since = tonumber(ends), tonumber(absent_since)
    if ends <= now then
      redis.call('HDEL', KEYS[1], owner)
      losses = losses + 1
    elseif seen_by ~= incarnation or in_doubt or not is_absent(ARGV[1] .. owner) then
      if absent_since ~= CONNECTED then
        note_owner(owner, ends, CONNECTED, seen_by)
      end
    elseif absent_since == CONNECTED then
      note_owner(owner, ends, now, seen_by)
    elseif absent_since == DEAD then
      ids[#ids + 1] = owner
    elseif now - absent_since >= tonumber(ARGV[3]) then
      note_owner(owner, ends, DEAD, seen_by)
      ids[#ids + 1], losses = owner, losses + 1
    end
  end
  dead = table.concat(ids, ' ')
  redis.call('HSET', KEYS[2], 'name', name, 'losses', losses, 'dead', dead, 'at', string.format('%.0f', now))
  redis.call('EXPIRE', KEYS[1], ARGV[5])
  redis.call('EXPIRE', KEYS[2], ARGV[5])
end
return {incarnation .. name, losses, dead}
