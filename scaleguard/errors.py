"""The one exception that ScaleGuard raises for bad input outside a training job."""


class ScaleGuardError(ValueError):
    """Input that ScaleGuard cannot use. The message names the cause."""
