"""When the program imported ScaleGuard. Its imports are taken to end there, if torch is among them by
then."""

import sys
import time

IMPORTS_ENDED_AT = time.monotonic() if "torch" in sys.modules else None
