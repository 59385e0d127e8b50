"""Reads the step rows of format 1, whose run.json does not name their columns."""

import numpy as np

from ..records.phases import OWN, PHASES
from ..records.steps import STEP, Array, Column, conform

COLUMNS = (
    Column("flags", "u4"),
    Column("samples"),
    Column("input_size"),
    Column("phases", width=11),
    Column("tail", width=11),
    Column("gc"),
    Column("gc_tail"),
    Column("gc_phase", "u4"),
    Column("span_labels", "u4", 2),
    Column("span_ms", width=2),
    Column("gradient_comm"),
    Column("extra_comm"),
    Column("unsplit"),
)


def upgrade(old: Array, first_step: int) -> Array:
    """The rows with today's columns. Raises ValueError where they hold an impossible value."""
    if (old["gc_phase"] >= len(PHASES)).any():
        raise ValueError("a record holds an impossible value, such as an unknown phase")
    rows = conform(old, STEP)
    rows["trainer_step"] = first_step + 1 + np.arange(len(rows))[:, None]
    # Format 1 names only the phase that held most of a step's collections. What does not fit into that
    # phase is spread over the rank's other phases.
    named = np.arange(len(PHASES)) == old["gc_phase"][..., None]
    inside = np.minimum(old["gc"][..., None], old["phases"]) * named
    others = old["phases"] * ~named * np.isin(np.arange(len(PHASES)), OWN)
    rest = (old["gc"] - inside.sum(axis=2)) / np.maximum(others.sum(axis=2), 1e-9)
    rows["gc_phases"] = inside + others * np.minimum(rest, 1)[..., None]
    return rows
