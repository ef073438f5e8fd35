import re

import pytest


def pytest_collection_modifyitems(items):
    """Tests of modules that import a kernel are the ones that every instruction set and build must pass."""
    for item in items:
        if re.search(r"^from itcore", item.path.read_text("utf-8"), re.M) and not item.get_closest_marker("processes"):
            item.add_marker(pytest.mark.kernels)
