"""The run folder: writing it as a run goes, and reading it back."""
