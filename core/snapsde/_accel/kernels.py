"""Operations that PyTorch's own choice of library runs slowly on a CPU. On a GPU, each is PyTorch's."""

from typing import Any

import torch
from torch import Tensor

WIDE_VECTORS = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
"""oneDNN uses them on any CPU that has them. MKL, which `@` calls, runs at half that speed on AMD's."""
LARGE_PRODUCT = 2**22
"""Multiplications. Fewer do not repay the longer way to oneDNN."""
THIN = 16
"""Nor does a product with a shorter side."""
FEW_ROWS, MANY_POINTS = 5, 512
LARGE_TANH = 2**13
PLACE_BITS = 29
"""The lowest bits of a double, which are zero if it was a single."""
TINY = 2e-38
"""A zero that carried its place would be subnormal, and some libraries make the CPU drop those."""


def tuned(x: Tensor) -> bool:
    """Whether these routes are open to x. A compiler chooses its own, and `torch.func` follows only plain ones."""
    return x.is_cpu and not (torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active())


def _single(x: Tensor) -> bool:
    return x.dtype == torch.float32 and tuned(x)


def product(a: Tensor, b: Tensor, plus: Tensor | None = None) -> Tensor:
    """`plus + a @ b`, for (B, i, j) and (B, j, k)."""
    (_, i, j), k = a.shape, b.shape[2]
    if not (WIDE_VECTORS and _single(a) and min(i, j, k) >= THIN and i * j * k >= LARGE_PRODUCT):
        return a.bmm(b) if plus is None else plus.baddbmm(a, b)
    return _Product.apply(a, b, plus)


def transformed(matrix: Tensor, points: Tensor) -> Tensor:
    """`matrix @ points`, for (i, j) or (B, i, j), and (B, j, n). On many points, oneDNN wins even if j is small."""
    one = len(points) == 1 and (matrix.ndim == 2 or len(matrix) == 1)
    if not (
        one and WIDE_VECTORS and _single(points) and matrix.shape[-2] >= FEW_ROWS and points.shape[2] >= MANY_POINTS
    ):
        return matrix @ points
    if points.requires_grad or matrix.requires_grad or not points.is_contiguous():
        return _Product.apply(matrix.reshape(1, *matrix.shape[-2:]), points, None)
    return torch.ops.mkldnn._linear_pointwise.default(
        matrix.view(1, -1, points.shape[1]), points[0].T, None, "none", [], ""
    )


def pointwise(matrices: Tensor, vectors: Tensor) -> Tensor:
    """Each point's matrix (i, j, n) times its vectors (B, j, n). In any other layout, each would be copied singly."""
    by_point = _Turned.apply(vectors, 2) @ _Turned.apply(matrices, 2).mT
    return _Turned.apply(by_point, 1)


class _Turned(torch.autograd.Function):
    """A contiguous copy, with the first so many of three axes put last. Only a matrix is transposed in blocks."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, count: int) -> Tensor:
        ctx.count, (before, after) = count, (x.shape[:count], x.shape[count:])
        return x.reshape(before.numel(), -1).T.contiguous().view(*after, *before)

    @staticmethod
    def backward(ctx: Any, pull: Tensor) -> tuple[Tensor, None]:
        return _Turned.apply(pull, 3 - ctx.count), None


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, plus: Tensor | None) -> Tensor:
        ctx.save_for_backward(a, b)
        ctx.save_for_forward(a, b)
        b = b if b[0].T.is_contiguous() else b.contiguous()  # oneDNN takes no other strides.
        bias = plus.flatten().contiguous() if plus is not None and plus.shape == (1, 1, b.shape[2]) else None
        parts = [torch.ops.mkldnn._linear_pointwise(a[k], b[k].T, bias, "none", [], "") for k in range(len(a))]
        out = torch.stack(parts) if len(parts) > 1 else parts[0].unsqueeze_(0)
        return out if plus is None or bias is not None else out.add_(plus)

    @staticmethod
    def backward(ctx: Any, pull: Tensor) -> tuple[Tensor | None, ...]:
        (a, b), wanted = ctx.saved_tensors, ctx.needs_input_grad
        by_a, by_b = product(pull, b.mT) if wanted[0] else None, product(a.mT, pull) if wanted[1] else None
        return by_a, by_b, pull if wanted[2] else None

    @staticmethod
    def jvp(ctx: Any, by_a: Tensor, by_b: Tensor, by_plus: Tensor | None) -> Tensor:
        a, b = ctx.saved_tensors
        return product(by_a, b, product(a, by_b, by_plus))


def tanh(x: Tensor) -> Tensor:
    """To within 2e-7, by way of the sigmoid, which is several times as fast."""
    return _Tanh.apply(x) if _single(x) and x.numel() >= LARGE_TANH else x.tanh()


class _Tanh(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(out := (x + x).sigmoid_().sub_(0.5).mul_(2))
        ctx.save_for_forward(out)
        return out

    @staticmethod
    def backward(ctx: Any, pull: Tensor) -> Tensor:
        return torch.ops.aten.tanh_backward(pull, *ctx.saved_tensors)

    jvp = backward


def sort_(x: Tensor) -> Tensor:
    """Along the last axis. It may overwrite x. NumPy sorts thirty times as fast as PyTorch."""
    if not tuned(x):
        return x.sort().values
    x.numpy().sort()
    return x


def argsort(x: Tensor) -> Tensor:
    """Of finite numbers, along the last axis. Each carries its place in its spare bits through a plain sort."""
    if not _single(x) or x.shape[-1] > 2**PLACE_BITS:
        return x.argsort()
    packed = (x + TINY).double().view(torch.int64).bitwise_or_(torch.arange(x.shape[-1], device=x.device))
    packed.view(torch.float64).numpy().sort()
    return packed.bitwise_and_(2**PLACE_BITS - 1)


def chunk_size(dim: int, device: torch.device) -> int:
    """Particles to work on at once: few enough to stay in a CPU's cache, or enough to fill a GPU."""
    return max(1024, (2**16 if device.type == "cpu" else 2**23) // dim)


def keep_freed_memory() -> None:
    """glibc hands freed memory back, up to twice the largest block that it has seen freed, and this is its limit.

    Otherwise each time step would fault its clouds in afresh. It changes the whole process, so only snapsde's own
    commands and workers call it.
    """
    torch.empty(2**25 - 2**16, dtype=torch.uint8, device="cpu")
