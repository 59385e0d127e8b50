"""The eleven phases of a step. Their order is the last axis of every phase array, on disk too."""

PHASES = (
    "data",
    "to_device",
    "forward",
    "backward",
    "optimizer",
    "comm",
    "wait",
    "callbacks",
    "validation",
    "checkpoint",
    "other",
)
(DATA, TO_DEVICE, FORWARD, BACKWARD, OPTIMIZER, COMM, WAIT, CALLBACKS, VALIDATION, CHECKPOINT, OTHER) = range(
    len(PHASES)
)

COMPUTE = [FORWARD, BACKWARD, OPTIMIZER]
# Work beside the training step itself.
ASIDE = [CALLBACKS, VALIDATION, CHECKPOINT]
# What a rank does by itself. Only these can make it the culprit.
OWN = [phase for phase in range(len(PHASES)) if phase not in (COMM, WAIT)]

# An adapter enters this as a step function starts. The time until the model is called counts as `to_device`
# if that call is seen, and otherwise as `other`.
BEFORE_FORWARD = len(PHASES)
