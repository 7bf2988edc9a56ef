"""Helpers of the end-to-end tests. Standard library only, but for pytest."""

import pytest

pytest.register_assert_rewrite("support.formats", "support.servers", "support.reference")
