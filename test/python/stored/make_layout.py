"""Packs the formats that a layout version introduced: `python -m stored.make_layout VERSION`.

Run it in test/python. A sample never changes.
"""

import sys
from pathlib import Path

import reference
import torch

from woqgemm import QuantizedWeight
from woqgemm.codegen import FORMATS


def main(version):
    torch.manual_seed(0)
    samples = {}
    for name, row in FORMATS.items():
        if row.layout_version != version:
            continue
        options = {"zeros": "int", "g_idx": True} if row.takes_zeros else {}
        # A partial super-block, a partial group and a partial unit.
        fields = reference.random_fields(name, 3, 301, group_size=48, **options)
        samples[name] = fields, QuantizedWeight(**fields).pack().data
    with Path(__file__).with_name(f"layout-{version}.pt").open("xb") as file:
        torch.save(samples, file)


if __name__ == "__main__":
    main(int(sys.argv[1]))
