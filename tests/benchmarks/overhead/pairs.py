"""Paired differences, which a machine that drifts cannot bias."""

import math
import statistics


def summary(differences, unit, digits=0):
    """The median, and its 95% interval by the sign test."""
    ordered = sorted(differences)
    outside = max(math.floor((len(ordered) - 1.96 * math.sqrt(len(ordered))) / 2), 0)
    low, middle, high = ordered[outside], statistics.median(ordered), ordered[-1 - outside]
    return f"{middle:.{digits}f} {unit} ({low:.{digits}f} to {high:.{digits}f}; {len(ordered)} pairs)"
