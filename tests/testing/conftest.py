from pytest_safepoint import world  # noqa: F401
