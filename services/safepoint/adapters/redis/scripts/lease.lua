-- include incarnation

-- A lease's value is the incarnation, the owner's token and, if the run is watched, this flag.
local WATCHED = '!'

-- Returns a lease's token, whether this incarnation granted it, and whether it is watched.
-- Another incarnation's lease proves nothing. It still keeps others out, so that a live owner has time to replace it.
local function read_lease(lease)
  if not lease then
    return nil
  end
  local watched = string.sub(lease, -1) == WATCHED
  local token = string.sub(lease, #incarnation + 1, watched and -2 or -1)
  return token, string.sub(lease, 1, #incarnation) == incarnation, watched
end
