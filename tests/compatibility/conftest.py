import pytest

from tests.compatibility import previous


@pytest.fixture(scope="session")
def previous_tree(tmp_path_factory):
    """The files of the previous release, from git's history."""
    if not previous.is_in_clone():
        pytest.skip(f"This clone lacks commit {previous.COMMIT}, the previous release. Fetch the whole history.")
    return previous.extract(tmp_path_factory.mktemp("previous"))
