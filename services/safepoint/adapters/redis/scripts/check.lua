-- KEYS: lease and watch, for each run. ARGV: lease time in ms (0 leaves it as it is), then each run's token.
-- Returns a letter for each run: Owned, Watched, Gone or Taken.
local states = {}
for run = 1, #ARGV - 1 do
  local lease = KEYS[2 * run - 1]
  local found = redis.call('MGET', lease, KEYS[2 * run])
  local owner, watched = owner_of(found[1])
  if owner == ARGV[run + 1] then
    if ARGV[1] ~= '0' then
      redis.call('PEXPIRE', lease, ARGV[1])
    end
    states[run] = (watched or found[2]) and 'W' or 'O'
  elseif owner then
    states[run] = 'T'
  else
    states[run] = 'G'
  end
end
return table.concat(states)
