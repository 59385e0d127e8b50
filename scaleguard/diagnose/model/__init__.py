"""Finds lost time, dates it, prices it with an interval, and writes the finding. It names no rule."""
