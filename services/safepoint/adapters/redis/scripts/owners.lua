-- The register of owners is a hash, KEYS[1], from each id to three words:
--   when the owner's leases end if it says no more, in ms;
--   0 while it is connected, then since when it has been absent, and -1 once it has been found dead;
--   the incarnation that last saw its connection, or "-". No other may conclude anything from its absence.
-- include incarnation
-- include presence
local CONNECTED, DEAD = 0, -1
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

local function note_owner(owner, ends, absent_since, seen_by)
  redis.call('HSET', KEYS[1], owner, string.format('%.0f %.0f %s', ends, absent_since, seen_by))
end
