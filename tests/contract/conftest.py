import pytest

from released_files import ARCHIVES, unpack


@pytest.fixture(scope="module")
def first_release(tmp_path_factory):
    """The folder of what the first release stored. It never changes, so nor do answers about it."""
    folder = tmp_path_factory.mktemp("released")
    unpack(ARCHIVES[0], folder)
    return folder
