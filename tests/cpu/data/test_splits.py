import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fluxlike as fl

COUNTS = st.lists(st.integers(5, 30), min_size=1, max_size=6)


def labels_with(counts):
    return np.random.default_rng(counts).permutation(np.repeat(np.arange(len(counts)), counts))


@given(COUNTS, st.integers(2, 5), st.booleans(), st.booleans())
def test_folds_hold_each_row_out_once_and_evenly(counts, k, shuffle, stratify):
    y = labels_with(counts)
    rows = np.arange(len(y))
    folds = fl.kfolds((rows, y), k, shuffle=shuffle, stratified=y if stratify else None)
    assert len(folds) == k and sorted(np.concatenate([out[0] for _, out in folds])) == [*rows]
    for (kept, labels), (out, _) in folds:
        assert sorted([*kept, *out]) == [*rows] and (y[kept] == labels).all()
        assert shuffle or sorted(kept) == [*kept]
    shares = np.array([np.bincount(out[1], minlength=len(counts)) for _, out in folds])
    assert np.ptp(shares.sum(1)) <= 1 and (not stratify or np.ptp(shares, axis=0).max() <= 1)


@given(COUNTS, st.floats(0.2, 0.8), st.booleans())
def test_a_stratified_split_keeps_each_share_and_the_sizes(counts, at, shuffle):
    y = labels_with(counts)
    parts = fl.splitobs((np.arange(len(y)), y), at, shuffle=shuffle, stratified=y)
    assert sorted(np.concatenate([rows for rows, _ in parts])) == [*range(len(y))]
    for (_, own), plain in zip(parts, fl.splitobs(y, at), strict=True):
        wanted = np.array(counts) * len(plain) / len(y)
        assert len(own) == len(plain)
        assert abs(np.bincount(own, minlength=len(counts)) - wanted).max() < 1


def test_labels_may_be_text_or_one_hot_and_a_seed_fixes_the_folds():
    names = list("aabbaabb")

    def held_out(labels, seed=3):
        folds = fl.kfolds({"x": np.arange(8)}, 2, shuffle=True, seed=seed, stratified=labels)
        return [out["x"].tolist() for _, out in folds]

    assert held_out(names) == held_out(fl.onehotbatch(names, "ab")) != held_out(names, seed=4)
    assert sorted(names[i] for i in held_out(names)[0]) == list("aabb")


@pytest.mark.parametrize(
    ("k", "labels", "message"),
    [
        (7, None, "6 rows cannot fill 7 folds"),
        (1, None, "k must be"),
        (3, list("aaaabb"), "the class 'b' has 2 rows"),
        (2, [0, 1], "one label for each of the 6 rows"),
        (2, True, "the labels themselves"),
        (2, [0, 0, 1, 1, 1, np.nan], "row 5 has nan"),
    ],
)
def test_folds_that_cannot_be_made_are_refused(k, labels, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fl.kfolds(np.arange(6), k, stratified=labels)
