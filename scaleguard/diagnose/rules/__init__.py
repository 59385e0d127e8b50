"""One rule a file. Each module's `Rule` subclass is found by `diagnose.catalogue`."""
