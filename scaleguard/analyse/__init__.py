"""Stage 3: join the ranks' records, split comm from wait, and keep a bounded summary."""
