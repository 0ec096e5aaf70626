"""The systems that save a conversation turn by turn. Only the peers' modules import the peers."""
