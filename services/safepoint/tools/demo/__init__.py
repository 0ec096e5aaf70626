"""`safepoint demo`: a guided story and a playback of recorded conversations, with the stand-ins that they need."""
