-- Goes before each lease script. Names this life of the server's data: a restart changes run_id, and a
-- failover or failback changes master_replid. What another incarnation stored may have been rolled back.
local function info(section, field)
  local text = redis.call('INFO', section)
  local _, last = string.find(text, field, 1, true)
  return string.sub(text, last + 1, last + 16)
end
local incarnation = info('server', 'run_id:') .. info('replication', 'master_replid:')

-- A lease's value is the incarnation, the owner's token and, if the run is watched, this flag.
local WATCHED = '!'

-- Returns a lease's token and whether it is watched, or nil if this incarnation did not grant it.
local function owner_of(lease)
  if not lease or string.sub(lease, 1, #incarnation) ~= incarnation then
    return nil
  end
  local watched = string.sub(lease, -1) == WATCHED
  return string.sub(lease, #incarnation + 1, watched and -2 or -1), watched
end
