"""What a test does without a tool that it needs."""

import os

import pytest


def skip_except_in_ci(reason):
    """CI must have every tool, so there the test fails."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
