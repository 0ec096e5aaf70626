-- Goes before each lease script. Names this life of the server's data: a restart changes run_id, and a
-- failover or failback changes master_replid. What another incarnation stored may have been rolled back.
local function info(section, field)
  local text = redis.call('INFO', section)
  local _, last = string.find(text, field, 1, true)
  return string.sub(text, last + 1, last + 16)
end
local incarnation = info('server', 'run_id:') .. info('replication', 'master_replid:')
