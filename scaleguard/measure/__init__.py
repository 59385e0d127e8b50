"""Stage 1, on every rank: read clocks on the training thread, and collect facts beside it."""
