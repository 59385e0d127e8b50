import os
import signal

import pytest

from tests.support.hosts import why_no_hosts

pytest_plugins = ["tests.stages"]

# The developer's own settings must not reach the tests.
for name in [name for name in os.environ if name.startswith("SCALEGUARD")]:
    del os.environ[name]
# A shell's background job ignores Ctrl-C, and every process that a test starts would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def hosts_available():
    if why := why_no_hosts():
        pytest.skip(why)
