"""Packages from the export paths of other libraries. `tests/torch/libraries` runs these."""

import json
import subprocess
from functools import partial
from pathlib import Path
from unittest import mock

import numpy
import torch
from ase.build import bulk, molecule
from calls import All, compiled, differing, natively
from nequip.data import from_ase
from nequip.data.transforms import ChemicalSpeciesToAtomTypeMapper, NeighborListTransform
from nequip.integrations.ase import NequIPCalculator
from nequip.model import NequIPGNNModel
from nequip.scripts import compile as nequip_compile
from nequip.utils.global_state import set_global_state
from safetensors.torch import load_file, save_file
from torch import nn
from torchvision import ops

import aotload


def test_torchvisions_detection_and_a_frozen_linear_layer(tmp_path: Path) -> None:
    torch.manual_seed(0)
    boxes, images = torch.rand(200, 4) * 24 - 4, torch.randn(2, 3, 12, 14)
    boxes[:, 2:] = boxes[:, :2] + boxes[:, 2:].abs()
    regions = torch.cat([torch.arange(200)[:, None] % 2, boxes], 1)
    module = All(
        {
            "nms": (partial(ops.nms, iou_threshold=0.3), boxes, torch.randint(50, (200,)).float()),
            "aligned": (
                partial(ops.roi_align, output_size=(3, 2), spatial_scale=0.5, aligned=True),
                images,
                regions,
            ),
            "sampled": (
                partial(ops.roi_align, output_size=3, sampling_ratio=2),
                images.clone(),
                regions.clone(),
            ),
            "linear": (nn.Linear(70, 33), torch.randn(9, 70)),
        }
    ).eval()
    package = compiled(module, module.inputs, tmp_path / "model.pt2", freezing=True)
    with torch.no_grad():
        assert differing(natively(package, module.inputs), module(*module.inputs), 1e-5) == []


def test_nequips_calculator_gives_energy_forces_and_stress(binary: str, tmp_path: Path) -> None:
    set_global_state()
    names, package = ["H", "O", "Cu"], tmp_path / "model.nequip.pt2"
    sizes = {"num_layers": 2, "num_features": 8, "radial_mlp_width": 16, "avg_num_neighbors": 10.0}
    model = NequIPGNNModel(seed=0, model_dtype="float32", type_names=names, r_max=4.0, **sizes)
    water, copper = molecule("H2O", vacuum=3, pbc=True), bulk("Cu", cubic=True) * (2, 1, 1)
    copper.rattle(0.1)
    types = ChemicalSpeciesToAtomTypeMapper(names, {it: it for it in names})
    example = NeighborListTransform(r_max=4.0)(types(from_ase(copper)))
    # Training is all that it leaves out of `nequip-compile`.
    with mock.patch.object(nequip_compile, "load_saved_model", return_value=(model, example)):
        nequip_compile.main(
            ["-", str(package), "--mode=aotinductor", "--device=cpu", "--target=ase"]
        )

    load = partial(
        NequIPCalculator.from_compiled_model, package, chemical_species_to_atom_type_map=True
    )
    torchs = load()
    with aotload.replace_torch_loader(backend="native"):
        ours = load()
    for atoms in (molecule("H2O"), water, copper):
        with mock.patch.object(
            aotload.Loader, "run", autospec=True, side_effect=aotload.Loader.run
        ) as run:
            ours.calculate(atoms, ["energy", "forces", "stress"])
        torchs.calculate(atoms, ["energy", "forces", "stress"])
        assert "stress" in torchs.results or not atoms.pbc.any()
        for name, expected in torchs.results.items():
            numpy.testing.assert_allclose(ours.results[name], expected, 1e-4, 1e-6, err_msg=name)

        # The calculator imports torch, so the command repeats its call where there is none.
        inputs, outputs = tmp_path / "inputs.safetensors", tmp_path / "outputs.safetensors"
        save_file({str(at): it.contiguous() for at, it in enumerate(run.call_args.args[1])}, inputs)
        command = [binary, "run", package, "--inputs", inputs, "--outputs", outputs, "--json"]
        assert json.loads(subprocess.check_output(command, env={}))["backend"] == "native"
        numpy.testing.assert_allclose(
            load_file(outputs)["1"].item(), torchs.results["energy"], 1e-4
        )
