-- Whether this server has no connection that is subscribed to the owner's channel. Nil if it will not say.
local function is_absent(channel)
  local reply = redis.pcall('PUBSUB', 'NUMSUB', channel)
  return reply[2] and reply[2] == 0
end
