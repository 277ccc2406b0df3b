"""export_potential.py OUT.pt2: exports a small interatomic potential in f64, with its forces."""

import sys

import torch
from torch import Tensor, nn
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx

CUTOFF = 2.5


class Potential(nn.Module):
    """A repulsion, and an untrained network on each atom's neighbourhood."""

    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.radial = nn.Linear(8, 16, dtype=torch.float64)
        self.readout = nn.Parameter(torch.randn(16, dtype=torch.float64) / 4)

    def energy(self, positions: Tensor, pairs: Tensor) -> Tensor:
        centres, neighbours = pairs[:, 0], pairs[:, 1]
        distances = (positions[neighbours] - positions[centres]).square().sum(1, True).sqrt()
        fade = (1 + torch.cos(distances * torch.pi / CUTOFF)) / 2
        basis = torch.exp(-4 * (distances - torch.arange(8, dtype=torch.float64) / 3).square())
        messages = self.radial(basis).tanh() * fade
        features = positions.new_zeros(positions.shape[0], 16).index_add(0, centres, messages)
        energy: Tensor = (self.readout * features.tanh()).sum() + (fade / distances**6).sum() / 10
        return energy

    def forward(self, positions: Tensor, pairs: Tensor) -> tuple[Tensor, Tensor]:
        """Takes [atoms, 3], and [pairs, 2] with each pair within the cutoff in both orders."""
        positions = positions.detach().requires_grad_()
        energy = self.energy(positions, pairs)
        return energy.detach(), -torch.autograd.grad(energy, positions)[0]


if __name__ == "__main__":
    model = Potential().requires_grad_(False)
    example = torch.randn(5, 3, dtype=torch.float64), torch.combinations(torch.arange(5))
    # An export cannot hold a call of autograd, so it is traced into plain operators first.
    traced = make_fx(model, tracing_mode="symbolic", _allow_non_fake_inputs=True)(*example)
    shapes = {0: Dim("atoms")}, {0: Dim("pairs")}
    program = torch.export.export(traced, example, dynamic_shapes=shapes)
    torch._inductor.aoti_compile_and_package(program, package_path=sys.argv[1])
