"""`make accuracy`: real jobs with planted faults, and healthy look-alikes."""
