"""Runs that are owned by an agent in another process, and written by whichever copy of the gateway it reaches.

A copy may die with a record in flight that no other can send again, so the lease proves nothing here. The log does:

- Each record of an opening names that opening and its request (`Remote`), and is built only on a record of the
  same opening. So once another writer's fence is accepted, no record of this one can be.
- A request is answered only when its records have been seen accepted. If another got in first, it starts again.
- Requests are numbered. The number on the head makes a repeat harmless, and a straggler void.

The lease only keeps other writers waiting. A release leaves no hot copy, as a record may still be in flight.
"""
