"""The decorator that every loss wears."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from fluxlike.compiled_calls import call_function
from fluxlike.core.arrays import device_clash
from fluxlike.core.errors import is_ours
from fluxlike.core.place import place_of, set_place

_F = TypeVar("_F", bound=Callable[..., Any])


def loss(function: _F) -> _F:
    """Compile a loss's plain calls, and make its errors start with its name."""

    @functools.wraps(function)
    def located(*args: Any, **kwargs: Any) -> Any:
        try:
            return call_function(function, *args, **kwargs)
        except Exception as error:
            if clash := device_clash(error, prediction=args[:1], target=(args[1:], kwargs)):
                set_place(clash, None, "", function.__name__)
                raise clash from None
            if is_ours(error) and place_of(error) is None:
                set_place(error, None, "", function.__name__)
            raise

    return cast(_F, located)
