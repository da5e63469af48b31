"""The recipe of Yang et al. as one would write it without snapsde: in plain PyTorch, and on torchsde with POT.

Neither shares any code with the kernel. Clouds are (n, d).
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

BATCH, PROJECTIONS, WIDTH, STEP, RATE = 1000, 1000, 128, 0.01, 1e-4
CRITIC_STEPS, PENALTY = 5, 0.1


class Network(nn.Module):
    def __init__(self, inputs: int, outputs: int, activation: nn.Module, residual: bool = False) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(a, b) for a, b in pairwise([inputs, WIDTH, WIDTH, WIDTH, outputs]))
        self.activation, self.residual = activation, residual
        for layer in self.layers:
            nn.init.xavier_normal_(layer.weight)
            nn.init.zeros_(layer.bias)

    def forward(self, x: Tensor) -> Tensor:
        first, second, third, last = self.layers
        x = self.activation(first(x))
        for layer in (second, third):
            x = x + self.activation(layer(x)) if self.residual else self.activation(layer(x))
        return last(x)


class Cubic(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.a = nn.Parameter(torch.full((4, dim), -0.5))

    def forward(self, x: Tensor) -> Tensor:
        a0, a1, a2, a3 = self.a
        return a0 + x * (a1 + x * (a2 + x * a3))


class Plain(nn.Module):
    """`method` is sliced or wgan, and `drift` is cubic or neural. If `coupled`, G is bidiagonal."""

    def __init__(
        self, times: Sequence[float], data: Sequence[Tensor], method: str, drift: str, coupled: bool = False
    ) -> None:
        super().__init__()
        self.times, self.data, d, self.device = [0, *times], data, data[0].shape[1], data[0].device
        self.generator = Network(d, d, nn.Tanh())
        self.drift = Cubic(d) if drift == "cubic" else Network(d, d, nn.Tanh())
        self.levels, self.below = nn.Parameter(torch.zeros(d)), nn.Parameter(torch.zeros(d - 1)) if coupled else None
        self.model = list(self.to(self.device).parameters())
        self.critics = nn.ModuleList(Network(d, 1, nn.LeakyReLU(0.2), d > 2) for _ in data if method == "wgan")
        betas = (0.5, 0.9) if self.critics else (0.9, 0.999)
        self.optimiser = torch.optim.Adam(self.model, RATE, betas, fused=True)
        if self.critics:
            self.critic_optimiser = torch.optim.Adam(self.critics.to(self.device).parameters(), RATE, betas, fused=True)

    def diffusion(self) -> Tensor:
        """G's diagonal, or all of it."""
        levels = nn.functional.softplus(self.levels)
        return levels if self.below is None else levels.diag() + self.below.diag(-1)

    def carry(self, x: Tensor) -> list[Tensor]:
        clouds, g = [], self.diffusion() * STEP**0.5
        for begin, end in pairwise(self.times):
            for _ in range(round((end - begin) / STEP)):
                noise = torch.randn(x.shape, device=self.device)
                x = x + STEP * self.drift(x) + (noise * g if g.ndim == 1 else noise @ g.T)
            clouds.append(x)
        return clouds

    def simulate(self) -> list[Tensor]:
        return self.carry(self.generator(torch.randn(BATCH, self.data[0].shape[1], device=self.device)))

    def batch(self, seen: Tensor) -> Tensor:
        return seen[torch.randint(len(seen), (BATCH,), device=self.device)]

    def sliced(self, x: Tensor, y: Tensor) -> Tensor:
        directions = nn.functional.normalize(torch.randn(PROJECTIONS, x.shape[1], device=self.device), dim=1)
        return ((directions @ x.T).sort().values - (directions @ y.T).sort().values).square().mean()

    def critic_loss(self, critic: nn.Module, made: Tensor, seen: Tensor, share: Tensor) -> Tensor:
        between = made.lerp(seen, share).requires_grad_()
        (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
        return critic(made).mean() - critic(seen).mean() + PENALTY * (slope.norm(dim=1) - 1).square().mean()

    def loss(self) -> Tensor:
        pairs = [(made, self.batch(seen)) for made, seen in zip(self.simulate(), self.data, strict=True)]
        if not self.critics:
            return sum(self.sliced(*pair) for pair in pairs)
        return sum(f(seen).mean() - f(made).mean() for f, (made, seen) in zip(self.critics, pairs, strict=True))

    def step(self) -> Tensor:
        for _ in range(CRITIC_STEPS if self.critics else 0):
            with torch.no_grad():
                clouds = self.simulate()
            self.critic_optimiser.zero_grad()
            for critic, made, seen in zip(self.critics, clouds, self.data, strict=True):
                self.critic_loss(critic, made, self.batch(seen), torch.rand(BATCH, 1, device=self.device)).backward()
            self.critic_optimiser.step()
        self.optimiser.zero_grad()
        (loss := self.loss()).backward(inputs=self.model)
        self.optimiser.step()
        return loss.detach()


class Libraries(Plain):
    """torchsde simulates, and POT gives the sliced distance. The noise is diagonal."""

    noise_type, sde_type = "diagonal", "ito"

    def f(self, t: Tensor, x: Tensor) -> Tensor:
        return self.drift(x)

    def g(self, t: Tensor, x: Tensor) -> Tensor:
        return self.diffusion().expand_as(x)

    def carry(self, x: Tensor) -> list[Tensor]:
        import torchsde

        # Told the step, the Brownian motion lays out its tree once.
        noise = torchsde.BrownianInterval(0.0, self.times[-1], x.shape, x.dtype, x.device, dt=STEP)
        return list(torchsde.sdeint(self, x, x.new_tensor(self.times), noise, "euler", STEP)[1:])

    def sliced(self, x: Tensor, y: Tensor) -> Tensor:
        import ot

        return ot.sliced_wasserstein_distance(x, y, n_projections=PROJECTIONS) ** 2
