import os

import pytest

from tests.support.hosts import why_no_hosts

# The developer's own settings must not reach the tests.
for name in [name for name in os.environ if name.startswith("SCALEGUARD")]:
    del os.environ[name]


@pytest.fixture
def hosts_available():
    if why := why_no_hosts():
        pytest.skip(why)
