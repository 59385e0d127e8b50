"""What the jobs need to know of their launch. None of the jobs knows of ScaleGuard or of a planted fault."""

import os

WORLD_SIZE = int(os.environ.get("WORLD_SIZE", 1))
PER_HOST = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
# Each job runs for this many epochs, of about twenty steps a rank.
EPOCHS = int(os.environ.get("FIELD_EPOCHS", 2))
# The job applies the fix for this fault, which it has as it stands.
FIXED = os.environ.get("FIELD_FIXED")
LIGHTNING = {"accelerator": "cpu", "devices": PER_HOST, "num_nodes": WORLD_SIZE // PER_HOST}
