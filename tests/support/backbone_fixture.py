import pytest

from handhold.bundle.backbone import backbone_file
from handhold.errors import ModelError


@pytest.fixture(scope="session")
def backbone():
    """The large model's real backbone, fetched into the usual cache."""
    try:
        return backbone_file()
    except ModelError as error:
        pytest.skip(str(error))
