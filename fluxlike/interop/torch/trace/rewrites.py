"""Functions of PyTorch's that lose a free size or a check in an export, in forms that keep it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch


def _einsum(equation: str, *operands: torch.Tensor) -> torch.Tensor:
    """The order of the products is planned for the example, since planning would fix the sizes."""
    planner, path = torch.backends.opt_einsum, None
    if len(operands) > 2 and planner.is_available() and planner.enabled:
        shapes = [tuple(map(_in_the_example, x.shape)) for x in operands]
        pairs, _ = planner.get_opt_einsum().contract_path(
            equation, *shapes, shapes=True, optimize=planner.strategy
        )
        if all(len(pair) == 2 for pair in pairs):
            path = [index for pair in pairs for index in pair]
    return torch.ops.aten.einsum(equation, operands, path=path)


def _in_the_example(size: Any) -> int:
    return size if isinstance(size, int) else int(size.node.hint)


def _chain_of_products(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    return functools.reduce(torch.matmul, tensors)


def _one_hot(input: torch.Tensor, num_classes: int = -1) -> torch.Tensor:
    if num_classes > 0:
        is_class = (input >= 0) & (input < num_classes)
        torch._assert_async(is_class.all(), "one_hot got a class that is out of range")
    return torch.nn.functional.one_hot(input, num_classes)


def _from_zero(
    function: Callable[..., Any], input: Any, dim: int, index: Any, *args: Any, **kwargs: Any
) -> Any:
    """These become `x[index] = ...`, in which a negative index would count from the end."""
    torch._assert_async((index >= 0).all(), "a negative index is out of range")
    return function(input, dim, index, *args, **kwargs)


_INDEXED_WRITES = (
    *(torch.index_add, torch.Tensor.index_add, torch.Tensor.index_add_),
    *(torch.index_copy, torch.Tensor.index_copy, torch.Tensor.index_copy_),
)
REWRITES: dict[Any, Callable[..., Any]] = {
    torch.einsum: _einsum,
    torch.linalg.multi_dot: _chain_of_products,
    torch.nn.functional.one_hot: _one_hot,
    **{function: functools.partial(_from_zero, function) for function in _INDEXED_WRITES},
}
