-- Names this life of the server's data: a restart changes run_id, a failover or failback changes master_replid, and a
-- slot that comes back to a cluster's node changes its epoch. What another incarnation stored may have been rolled back.
local function ask(...)
  local text = redis.pcall(...)
  return text.err and error({err = 'NOINFO ' .. text.err}) or text
end
local function field(text, name)
  local _, last = string.find(text, name, 1, true)
  return last and string.sub(text, last + 1, last + 16) or error({err = 'NOINFO it has no ' .. name})
end
local info = ask('INFO', 'server', 'replication')
if not string.find(info, 'role:master', 1, true) then
  return {err = 'READONLY replica'}
end
local incarnation = field(info, 'run_id:') .. field(info, 'master_replid:')
if string.find(info, '_mode:cluster', 1, true) then
  local epoch = string.match(field(ask('CLUSTER', 'INFO'), 'cluster_my_epoch:'), '%d+')
  incarnation = string.sub(incarnation, 1, 24) .. string.format('%08x', epoch)
end

-- A primary is in doubt once its replicas have left or one has gone quiet, as a replica that was promoted looks the
-- same, and both would then answer. It proves nothing: each write is confirmed in the log, and nothing stored is used.
local in_doubt = false
if string.find(info, 'repl_backlog_active:1', 1, true) then
  local online, quiet = false, false
  for lag in string.gmatch(info, 'state=online,offset=%d+,lag=(%d+)') do
    online, quiet = true, quiet or tonumber(lag) > 2
  end
  in_doubt = quiet or not online
end
-- The reply to a write. For -1, the client finds out whether this server is still the primary.
local DONE = in_doubt and -1 or 1
