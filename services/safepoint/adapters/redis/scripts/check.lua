#!lua flags=allow-oom
-- KEYS: lease and watch, for each run. ARGV: lease time in ms (0 leaves it as it is), whether the owner is in another
-- process than the caller (1 or 0), then each run's token.
-- Returns a letter for each run: Owned, Watched, Gone or Taken.
-- include lease
local renews = ARGV[1] ~= '0'
local states = {}
for run = 1, #ARGV - 2 do
  local lease = KEYS[2 * run - 1]
  local found = redis.call('MGET', lease, KEYS[2 * run])
  local token, is_current, watched, owner = read_lease(found[1])
  local is_callers = token == ARGV[run + 2]
  if is_callers and ARGV[2] == '1' and owner ~= '' then
    -- The lease must outlive the gateway that acquired it.
    redis.call('SET', lease, (string.gsub(found[1], '@%x+', '')), 'PX', ARGV[1])
  elseif is_callers and renews then
    redis.call('PEXPIRE', lease, ARGV[1])
  end
  if is_callers and is_current then
    -- A renewal confirms no write, so it need not hear of a doubt.
    states[run] = (watched or found[2] or in_doubt and not renews) and 'W' or 'O'
  elseif is_current and not in_doubt then
    -- In doubt, the caller may own the run on the other primary, so only the log can tell it to stop.
    states[run] = 'T'
  else
    states[run] = 'G'
  end
end
return table.concat(states)
