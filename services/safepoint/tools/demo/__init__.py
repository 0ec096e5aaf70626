"""`safepoint demo`: a guided story and a replay of recorded conversations, with the stand-ins that they need."""
