"""export_models.py FOLDER: exports MiniLM and ResNet-50 as a Triton model repository.

Beside each model's configuration it saves some inputs, with eager torch's answer.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RESNET = "microsoft/resnet-50"
SENTENCES = ["A cat sleeps.", "The server loads a model on its first request.", "Hello"]


class Embedder(nn.Module):
    """It is exported with keywords and a dict, so its tensors have names."""

    def __init__(self) -> None:
        super().__init__()
        self.model = transformers.AutoModel.from_pretrained(MINILM).eval()

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> dict[str, Tensor]:
        states = self.model(input_ids=input_ids, attention_mask=attention_mask)[0]
        mask = attention_mask.unsqueeze(-1)
        return {"embedding": (states * mask).sum(1) / mask.sum(1)}


class Classifier(nn.Module):
    """Its tensors have only their positions."""

    def __init__(self) -> None:
        super().__init__()
        self.model = transformers.AutoModelForImageClassification.from_pretrained(RESNET).eval()

    def forward(self, pixels: Tensor) -> Tensor:
        logits: Tensor = self.model(pixels).logits
        return logits


def save(folder: Path, program: ExportedProgram, **example: Tensor) -> None:
    package = folder / "1/model.pt2"
    package.parent.mkdir(parents=True, exist_ok=True)
    torch._inductor.aoti_compile_and_package(program, package_path=str(package))
    (folder / "config.pbtxt").write_text('platform: "torch_aoti"\n')
    arrays: dict[str, Any] = {name: tensor.numpy() for name, tensor in example.items()}
    np.savez(folder / "example.npz", **arrays)


@torch.no_grad()
def export(repository: Path) -> None:
    batch, embedder, classifier = Dim("batch", max=256), Embedder(), Classifier()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    encoded = tokenizer(SENTENCES, padding=True, return_tensors="pt")
    texts = {name: encoded[name] for name in ("input_ids", "attention_mask")}
    length = Dim("length", max=512)
    sizes = {name: {0: batch, 1: length} for name in texts}
    program = torch.export.export(embedder, (), texts, dynamic_shapes=sizes)
    save(repository / "minilm", program, **texts, **embedder(**texts))

    # torch's choice of a convolution lowers this model's bound on the batch to 15.
    images = torch.randn(2, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    program = torch.export.export(classifier, (images,), dynamic_shapes=({0: batch},))
    save(repository / "resnet", program, images=images, logits=classifier(images))


if __name__ == "__main__":
    export(Path(sys.argv[1]))
