"""served_models.py FOLDER: exports MiniLM and ResNet-50 as a Triton model repository."""

import sys
from pathlib import Path

import torch
import transformers
from torch import Tensor, nn
from torch.export import Dim

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RESNET = "microsoft/resnet-50"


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


@torch.no_grad()
def export(repository: Path) -> None:
    batch = Dim("batch", max=256)
    texts = {"input_ids": torch.ones(2, 9).long(), "attention_mask": torch.ones(2, 9).long()}
    sizes = dict.fromkeys(texts, {0: batch, 1: Dim("length", max=512)})
    images = (torch.zeros(2, 3, 224, 224),)
    programs = {
        "minilm": torch.export.export(Embedder(), (), texts, dynamic_shapes=sizes),
        "resnet": torch.export.export(Classifier(), images, dynamic_shapes=({0: batch},)),
    }
    for name, program in programs.items():
        package = repository / name / "1/model.pt2"
        package.parent.mkdir(parents=True, exist_ok=True)
        torch._inductor.aoti_compile_and_package(program, package_path=str(package))
        (repository / name / "config.pbtxt").write_text('platform: "torch_aoti"\n')


if __name__ == "__main__":
    export(Path(sys.argv[1]))
