import os

import pytest

# Test workers share the cores, and the user's own choice of kernels must not leak in.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
for name in [name for name in os.environ if name.startswith("MICROTWIN_KERNEL")]:
    del os.environ[name]

pytest.register_assert_rewrite("support")

pytest_plugins = ["support.registries", "support.shared_cases"]
