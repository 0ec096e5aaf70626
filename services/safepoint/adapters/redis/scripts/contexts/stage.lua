#!lua
-- KEYS: guard and context, for each customer. ARGV: the context's time to live in ms, then token and value for each.
-- Returns 1 for each that was staged, else 0.
-- include incarnation
local staged = {}
for at = 1, #KEYS, 2 do
  local token = ARGV[at + 1]
  local is_valid = string.sub(token, 1, #incarnation) == incarnation and redis.call('HGET', KEYS[at], 'token') == token
  if is_valid then
    redis.call('SET', KEYS[at + 1], ARGV[at + 2], 'PX', ARGV[1])
  end
  staged[#staged + 1] = is_valid and 1 or 0
end
return staged
