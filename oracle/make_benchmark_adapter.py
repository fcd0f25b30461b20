#!/usr/bin/env python3
"""Writes a GGUF LoRA adapter with random weights, for every linear layer in the blocks of a GGUF model."""

import argparse
import re
from pathlib import Path

import gguf
import numpy as np

#: The names of matrices that are no linear layers, and those of routed experts.
LEFT_OUT = re.compile(r"conv|norm|_ape|tid2eid|nextn|_exps")


class Header(gguf.GGUFReader):
    """Reads only the tensors' shapes, so that a model may have types which this package does not know."""

    shapes: dict[str, list[int]]

    def _build_tensors(self, _: int, fields: list[gguf.ReaderField]) -> None:
        self.shapes = {field.name: field.parts[3].tolist()[::-1] for field in fields}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--type", choices=["float16", "float32"], default="float16")
    arguments = parser.parse_args()

    header = Header(arguments.model)
    writer = gguf.GGUFWriter(arguments.out, header.fields["general.architecture"].contents())
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", arguments.rank)
    rng = np.random.default_rng(1)
    for name, shape in header.shapes.items():
        if re.fullmatch(r"blk\..*\.weight", name) and len(shape) > 1 and not LEFT_OUT.search(name):
            *stack, outputs, inputs = shape
            a = rng.normal(0, inputs**-0.5, [*stack, arguments.rank, inputs])
            b = rng.normal(0, 0.1 * arguments.rank**-0.5, [*stack, outputs, arguments.rank])
            writer.add_tensor(f"{name}.lora_a", a.astype(arguments.type))
            writer.add_tensor(f"{name}.lora_b", b.astype(arguments.type))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main()
