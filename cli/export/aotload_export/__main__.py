"""python -m aotload_export MODEL -o OUT.pt2"""

import argparse
import sys
from pathlib import Path

import torch

from .artifact import check_output, compile_llama
from .checkpoint import load_pretrained, locate
from .errors import ExportError

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="aotload_export",
        description="Export a Llama-architecture model as an AOTInductor artifact for the CPU.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    parser.add_argument("model", help="a Hugging Face name, or a folder with config.json")
    parser.add_argument("-o", "--output", type=Path, required=True, help="a .pt2 or .so to write")
    parser.add_argument("--dtype", choices=DTYPES, default="bf16", help="the type of the weights")
    parser.add_argument("--max-seq-length", type=int, default=1024, help="the context, in tokens")
    parser.add_argument("--static", action="store_true", help="one token a call, as torchchat")
    parser.add_argument(
        "--attention",
        choices=["fused", "math"],
        default="fused",
        help="one attention operator, or torchchat's two matrix products",
    )
    arguments = parser.parse_args()
    if arguments.max_seq_length < 2:
        parser.error("--max-seq-length must be at least 2")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    try:
        check_output(arguments.output)
        model = load_pretrained(arguments.model, DTYPES[arguments.dtype], arguments.max_seq_length)
        tokenizer = locate(arguments.model, ["tokenizer.json"]) / "tokenizer.json"
        print(f"compiling {arguments.model}; this takes minutes", file=sys.stderr)
        compile_llama(
            model,
            arguments.output,
            static=arguments.static,
            math_attention=arguments.attention == "math",
        )
    except (ExportError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    print(f"wrote {arguments.output}", file=sys.stderr)
    if tokenizer.exists():
        print(f"its tokenizer is {tokenizer}", file=sys.stderr)
    return 0


if __name__ == "__main__":
    sys.exit(main())
