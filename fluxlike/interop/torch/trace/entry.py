"""`trace_torch`, kept apart from the rest of tracing, which imports PyTorch."""

from typing import Any

from fluxlike.core.errors import InputTypeError, public
from fluxlike.interop.aten.layer import TorchModule
from fluxlike.interop.torch.standard import is_module


@public
def trace_torch(module: Any, /, *example: Any, **keywords: Any) -> TorchModule:
    """Any module that `torch.export` can trace, as a layer that runs without PyTorch.

    Tracing records the operations that the module runs on an example. `model(x)` is then the module
    in `eval()` mode, and a training pass is the module in `train()` mode. Batch, length and image
    size stay free where the module allows.

    Both modes are compared with PyTorch on the example, in value, gradient and buffers. That
    runs on the CPU, so keep the example small. The module is left as it was.

    Args:
        module: A `torch.nn.Module`, which may have a `forward` of its own.
        *example: The arguments of one call: tensors or other arrays in PyTorch's layout, plain
            values, and containers of them. Only the arrays can change in later calls.
        **keywords: The keywords of that call, which are read in the same way.

    Returns:
        A layer that takes and gives what the module does, in PyTorch's layout. A Transformers
        output becomes a dict. Its paths are PyTorch's names, and ties, buffers and frozen flags
        carry over.

    Raises:
        ValueError: The module cannot be traced, uses operators that have no rule, or differs from
            its trace. If that is so only in training, and the module is in `eval()` mode, there
            is a warning instead.

    Examples:
        >>> import torch
        >>> module = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        >>> model = fl.trace_torch(module, torch.randn(2, 5, 8))
        >>> model(np.ones((3, 7, 8))).shape, model.linear1.weight.shape
        ((3, 7, 8), (16, 8))
    """
    if not is_module(module):
        raise InputTypeError(
            f"trace_torch takes a torch.nn.Module, got {type(module).__name__}. Wrap a function "
            "in a module; for a state dict or a file, build the model and use load_torch"
        )
    from fluxlike.interop.torch.trace.build import traced

    return traced(module, example, keywords)
