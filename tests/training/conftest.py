import pytest

from support.dataset_trees import write_dexycb, write_ho3d, write_mano


@pytest.fixture(scope="session")
def root(tmp_path_factory):
    """Holds the folders ho3d and dexycb, and mano.pkl."""
    root = tmp_path_factory.mktemp("data")
    write_ho3d(root / "ho3d", frames=8), write_dexycb(root / "dexycb"), write_mano(root / "mano.pkl")
    return root
