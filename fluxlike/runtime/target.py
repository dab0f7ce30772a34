"""Whether fluxlike itself is tracing a program, and for which platform."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax

# JAX's own caches tell traces apart by this, as by its settings.
_PLATFORM, _PATIENT = jax.make_user_context(None), jax.make_user_context(False)


def tracing_for(device: jax.Device | None) -> contextlib.AbstractContextManager:
    """Say where what is traced in the block will run. None says that this is not known."""
    is_cuda = (
        device and device.platform == "gpu" and "cuda" in device.client.platform_version.lower()
    )
    return _PLATFORM("cuda" if is_cuda else device and device.platform)


def platform() -> str | None:
    """The platform, while fluxlike traces one of its own programs."""
    return _PLATFORM.value


def likely_platform() -> str | None:
    """The platform that is being traced for, by anyone, or None if only lowering will tell."""
    if known := platform():
        return known
    if (device := jax.config.values["jax_default_device"]) is not None:
        return device if isinstance(device, str) else device.platform
    return "cpu" if jax.default_backend() == "cpu" else None


def patient(is_patient: bool = True) -> contextlib.AbstractContextManager:
    """Say that what is traced in the block will run so often that it repays a slow compilation."""
    return _PATIENT(is_patient)


def is_hurried() -> bool:
    """Whether a kernel should prefer the form that is compiled soonest."""
    return platform() is not None and not _PATIENT.value


def by_platform(*args: Any, **forms: Callable[..., Any]) -> Any:
    """`lax.platform_dependent`, which traces only the platform's own form if that is known."""
    if (known := platform()) is None:
        return jax.lax.platform_dependent(*args, **forms)
    return forms.get(known, forms["default"])(*args)


def default_device() -> jax.Device:
    """Where JAX computes with arrays that are bound to no device."""
    chosen = jax.config.values["jax_default_device"]
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]
