"""Rules that go by facts about the job, and not by the times of its steps."""
