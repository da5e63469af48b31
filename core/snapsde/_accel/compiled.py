"""Time steps as one fused kernel."""

from collections.abc import Callable
from functools import cache
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from snapsde.errors import say_once

CPU_OPTIONS: dict[str, Any] = {"cpp.threads": 1, "cpp.enable_floating_point_contract_flag": "fast"}
"""With one thread, a kernel does not depend on the size for which it was first compiled."""


@cache
def compiled(steps: Callable[..., Tensor], cpu: bool) -> Callable[..., Tensor]:
    """`steps(model, ...)` compiled; or as it stands, for a model that fails to compile.

    The two round differently. So which one runs must not depend on what this process has compiled before.
    PyTorch keeps the kernel on disk. It serves every seed and, on a CPU, every number of points.
    """
    kernel: Callable[..., Tensor] = torch.compile(steps, dynamic=False, options=CPU_OPTIONS if cpu else None)
    kernel = torch._dynamo.config.patch(recompile_limit=2**30, accumulated_recompile_limit=2**30)(kernel)
    failed: WeakSet[object] = WeakSet()

    def guarded(model: object, *rest: object) -> Tensor:
        if model not in failed:
            for points in (part for part in rest if cpu and isinstance(part, Tensor) and part.ndim == 3):
                torch._dynamo.maybe_mark_dynamic(points, 2)
            try:
                return kernel(model, *rest)
            except Exception as error:
                cause = str(error).partition("\n")[0]
                say_once(f"Could not compile the simulation, so it runs more slowly: {cause}")
                failed.add(model)
        return steps(model, *rest)

    return guarded
