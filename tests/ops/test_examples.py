"""The two training examples reach their stated accuracy."""

import numpy as np
import pytest

from examples import addition, digits


def test_sums_are_encoded_lowest_digit_first():
    assert addition.encode(np.array([987_045])).tolist() == [[7, 8, 9, 5, 4, 0, 2, 3, 0, 1]]


@pytest.mark.optimised
def test_transformer_adds_unseen_pairs():
    assert addition.train() >= 0.99


@pytest.mark.optimised
def test_cnn_reads_held_out_digits():
    assert digits.train() >= 0.97
