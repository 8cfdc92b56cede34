import pickle

import pytest

from handhold.errors import DataError, InputError, ModelError, ServerError


@pytest.mark.parametrize(
    "error",
    [InputError("code", "Words.", "box"), ServerError("code", "Words."), ModelError("Words."), DataError("Words.")],
)
def test_errors_survive_pickling(error):
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), vars(copy)) == (type(error), "Words.", vars(error))
