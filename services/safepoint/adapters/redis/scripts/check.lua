#!lua flags=allow-oom
-- KEYS: lease and watch, for each run. ARGV: lease time in ms (0 leaves it as it is), then each run's token.
-- Returns a letter for each run: Owned, Watched, Gone or Taken. The empty token asks whether anybody has the run.
-- include lease
local renews = ARGV[1] ~= '0'
local states = {}
for run = 1, #ARGV - 1 do
  local lease, token = KEYS[2 * run - 1], ARGV[run + 1]
  local found = redis.call('MGET', lease, KEYS[2 * run])
  local owner, is_current, watched = read_lease(found[1])
  if owner == token and renews then
    redis.call('PEXPIRE', lease, ARGV[1])
  end
  if owner == token and is_current then
    -- A renewal confirms no write, so it need not hear of a doubt.
    states[run] = (watched or found[2] or in_doubt and not renews) and 'W' or 'O'
  elseif is_current and not in_doubt or owner and token == '' then
    -- In doubt, the caller may own the run on the other primary, so only the log can tell it to stop.
    states[run] = 'T'
  else
    states[run] = 'G'
  end
end
return table.concat(states)
