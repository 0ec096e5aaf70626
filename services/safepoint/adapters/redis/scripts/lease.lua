-- include incarnation

-- A lease's value is the incarnation and the token. Then come "@" and the owner's id, unless the owner is an agent on
-- the HTTP API or a process of 0.1.0. Last comes this flag, if the run is watched.
local WATCHED = '!'

-- Returns a lease's token, whether this incarnation granted it, whether it is watched, and its owner's id or ''.
-- Another incarnation's lease proves nothing. It still keeps others out, so that a live owner has time to replace it.
local function read_lease(lease)
  if not lease then
    return nil
  end
  local token, owner, flag = string.match(lease, '^([^@!]*)@?(%x*)(!?)', #incarnation + 1)
  return token, string.sub(lease, 1, #incarnation) == incarnation, flag == WATCHED, owner
end
