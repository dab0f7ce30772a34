"""One table of the functions that take data, and one of the forms that data comes in."""

import datetime

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fluxlike as fl
from fluxlike.data.batches import arguments
from tests.helpers import assert_close, assert_on, host
from tests.samples.catalogue import LAYERS, build
from tests.samples.forms import CLASSES, FLOATS, FUNCTIONS, KEPT, assert_one_result, every_function


def pandas(x, **options):
    pd = pytest.importorskip("pandas")
    index = np.arange(len(x))[::-1]  # an index must not reorder anything
    return (pd.Series if x.ndim == 1 else pd.DataFrame)(x, index=index, **options)


def polars(x):
    pl = pytest.importorskip("polars")
    return pl.Series(x) if x.ndim == 1 else pl.from_numpy(x, orient="row")


def narrow(x, floats, integers):
    return x.astype({"f": floats, "i": integers, "b": bool}[x.dtype.kind])


FORMS = {
    "list": lambda x: x.tolist(),
    "list of rows": list,
    "objects": lambda x: x.astype(object),
    "big-endian": lambda x: x.astype(x.dtype.newbyteorder(">")),
    "masked, with nothing hidden": np.ma.masked_array,
    "float16 and int8": lambda x: narrow(x, np.float16, np.int8),
    "bfloat16 and uint16": lambda x: jnp.asarray(narrow(x, jnp.bfloat16, np.uint16)),
    "pandas": pandas,
    "pandas, nullable": lambda x: pandas(x).convert_dtypes(),
    "polars": polars,
}


@every_function
def test_every_form_of_data_gives_one_result(name, move):
    # A trainer compiles again for each type, and batches all go the way of a loader's.
    few = ("list", "pandas, nullable", "masked, with nothing hidden")
    forms = {label: FORMS[label] for label in (few if name == "training" else FORMS)}
    with jax.default_device(move.device):
        assert_one_result(FUNCTIONS[name], forms)


@every_function
def test_what_a_masked_array_hides_never_counts_in_silence(name):
    x, y = (
        np.ma.masked_array(a, np.arange(a.size).reshape(a.shape) == 0) for a in (FLOATS, CLASSES)
    )
    with pytest.raises(ValueError, match="masked array"):
        FUNCTIONS[name](x, y, KEPT)


@pytest.mark.parametrize("code", LAYERS)
def test_every_layer_takes_lists_and_refuses_hidden_values(code):
    layer, x = build(code)
    assert_close(*jax.jit(lambda m: (m(x.tolist()), m(x)))(layer))
    with pytest.raises(ValueError, match="masked array"):
        layer(np.ma.masked_array(x, np.ones(x.shape, bool)))


def test_a_masked_array_may_hide_what_a_mask_leaves_out():
    hidden = np.ma.masked_equal([1.0, -999.0, 3.0], -999)
    assert fl.read(fl.mse([1.0, 2.0, 3.0], hidden, mask=~hidden.mask)) == 0
    assert arguments(hidden, mask=~hidden.mask)[0][::2].tolist() == [1, 3]
    for data in (hidden, hidden.astype(int), [hidden, hidden]):
        for take in (arguments, lambda data: list(fl.DataLoader(data, 3))):
            with pytest.raises(ValueError, match="masked array"):
                take(data)


@pytest.mark.parametrize("label", FORMS)
def test_a_mover_takes_every_form(label, move):
    for x in (FLOATS, CLASSES):
        data = FORMS[label](x)
        if label == "objects" or (label == "list of rows" and x.ndim > 1):
            continue  # a mover leaves objects alone, and a list of arrays a list
        piped = [] if label == "polars" and x.ndim == 1 else [data | move]  # polars takes the |
        for moved in (move(data), move({"x": data})["x"], *piped):
            assert_on(moved, move)
            assert_close(moved, x)


def test_a_table_with_mixed_columns_works_or_names_the_column(move):
    frame = pandas(FLOATS).set_axis(["a", "flag", "count"], axis=1)
    frame = frame.assign(flag=KEPT, count=pandas(CLASSES, dtype="Int64"))
    expected = np.stack([FLOATS[:, 0], KEPT, CLASSES], 1)
    assert_close((fl.relu(frame), move(frame), *fl.DataLoader(frame, 4)), (expected,) * 3)
    gap = frame.assign(count=frame["count"].where(KEPT))
    for table, words in ((frame.assign(flag="yes"), "'flag' holds 'yes'"), (gap, "'count' holds")):
        for take in (fl.relu, move, lambda x: fl.predict(fl.relu, x)):
            with pytest.raises(TypeError, match=words):
                take(table)
    names = pandas(np.array(["a", "b"]))
    assert move({"names": names})["names"] is names
    assert host(fl.onehotbatch(names, "ba").indices)[0].tolist() == [1, 0]


def test_decimals_and_long_doubles_are_numbers_and_dates_are_not():
    pl = pytest.importorskip("polars")
    assert_close(fl.relu(pl.DataFrame(FLOATS).cast(pl.Decimal(10, 3))), FLOATS)
    assert_close(fl.relu(FLOATS.astype(np.longdouble)), FLOATS)
    with pytest.raises(TypeError, match="column 'day' holds"):
        fl.relu(pl.DataFrame({"a": [1.0], "day": [datetime.date(2024, 1, 1)]}))
