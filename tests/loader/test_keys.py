"""An output and a type for each matrix of a batch."""

import numpy as np
import pytest
import torch

import sparseloader as sl

VALUES = np.array([[0, 3, 1], [2, 0, 0], [0, 0, 0], [4, 5, 6]])


@pytest.fixture
def stores():
    return dict.fromkeys("abc", sl.load(VALUES, device="cpu"))


def test_each_key_has_its_own_output_and_type(stores):
    options = {"output": {"a": "ranked", "b": "csr"}, "dtype": {"b": torch.float64}}
    (batch,) = sl.SparseLoader(stores, max_length=1, **options)
    assert batch["a"].values.tolist() == [[3], [2], [0], [6]]
    assert (batch["b"].layout, batch["c"].layout) == (torch.sparse_csr, torch.strided)
    assert (batch["b"].dtype, batch["c"].dtype) == (torch.float64, torch.float32)
    assert batch["b"].to_dense().tolist() == batch["c"].tolist() == VALUES.tolist()


def test_each_ranked_key_may_have_its_own_length(stores):
    (batch,) = sl.SparseLoader(stores, output="ranked", max_length={"a": 1, "b": 2, "c": 5})
    assert [batch[key].values.shape[1] for key in "abc"] == [1, 2, 5]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"output": {"X": "csr"}}, KeyError, "output names 'X', and .* 'a', 'b', 'c'"),
        ({"dtype": {"index": torch.int32}}, KeyError, "dtype names 'index'"),
        ({"output": {"a": "csr"}, "max_length": 3}, ValueError, "only for output='ranked'"),
        ({"output": {"a": "ranked"}}, ValueError, "needs max_length"),
        ({"output": {"a": "ranked"}, "max_length": {"a": 1, "b": 1}}, ValueError, "only for"),
    ],
)
def test_bad_keys_are_refused(stores, options, error, message):
    with pytest.raises(error, match=message):
        sl.SparseLoader(stores, **options)
