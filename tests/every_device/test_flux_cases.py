"""Every value and gradient that Flux.jl itself computed for `data/flux_cases.json`."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fluxlike as fl
from tests.helpers import ROOT, assert_close, assert_on

pytestmark = pytest.mark.usefixtures("without_tf32")
CASES = json.loads((ROOT / "tests/data/flux_cases.json").read_text())["cases"]


def decode(value):
    if isinstance(value, list):
        return [decode(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "tuple" in value:
        return tuple(decode(value["tuple"]))
    if "shape" in value:
        return np.array(value["data"], value["dtype"]).reshape(value["shape"])
    return {key: decode(item) for key, item in value.items()}


@pytest.mark.parametrize("case", CASES, ids=[case["id"] for case in CASES])
def test_agrees_with_flux(case, move):
    case = {name: decode(value) for name, value in case.items()}
    model = eval(case["make"], {**vars(fl), "np": np, "jnp": jnp})
    model = fl.replace(model, case["params"]) if "params" in case else model
    model, args = move((model if isinstance(model, fl.Layer) else fl.Chain(model), case["args"]))
    kwargs = case.get("kwargs", {})

    def forward(model, args):
        if case.get("train"):
            return fl.in_training(lambda m: m(*args, **kwargs))(model)
        return fl.testmode(model)(*args, **kwargs), model

    def objective(model, args):
        return (jax.tree.leaves(forward(model, args)[0])[0] * case["cotangent"]).sum()

    @jax.jit
    def everything(model, args):
        return forward(model, args), "cotangent" in case and fl.gradient(objective, model, args)

    (output, after), grads = everything(model, args)
    assert_on(output, move)
    assert_close(output, case["output"], 1e-4)
    for path, expected in case.get("state_after", {}).items():
        assert_close(fl.state(after)[path], expected, 1e-4)
    if "cotangent" in case:
        by_model, by_args = grads
        for path, expected in case.get("grad_params", {}).items():
            assert_close(fl.state(by_model)[path], expected, 1e-3)
        for index, expected in case.get("grad_args", {}).items():
            assert_close(by_args[int(index)], expected, 1e-3)
