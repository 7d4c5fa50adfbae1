"""Run by torchrun: saves what this rank computes and holds for each model in a folder."""

import sys
from pathlib import Path

import pytest
import tiny_models
import torch
import torch.distributed as dist

import woqgemm


def observe(folder, group=None):
    format, _, size = folder.name.partition("@")[2].partition("-")
    model = woqgemm.from_pretrained(
        folder,
        format or None,
        group_size=int(size) if size else "auto",
        dtype=torch.float32,
        precision="exact",
        process_group=group,
    )
    prompt = tiny_models.TOKENS[:1]
    seen = {
        "logits": tiny_models.logits(model),
        "tokens": model.generate(prompt, max_new_tokens=4, do_sample=False),
        "weights": sum(w.numel() for w in tiny_models.weights_of(model.model.layers).values()),
    }
    if folder.name == "gptq_v1_act_order":
        seen["static"] = model.generate(prompt, max_new_tokens=4, cache_implementation="static")
        mlp = torch.compile(model.model.layers[0].mlp, backend="aot_eager", fullgraph=True)
        with torch.no_grad():
            seen["compiled"] = mlp(torch.ones(1, 64))
        if group is not None:
            with pytest.raises(NotImplementedError, match="no gradient"):
                model(prompt, labels=prompt).loss.backward()
        seen["bf16"] = tiny_models.logits(model.bfloat16())
    return seen


if __name__ == "__main__":
    root = Path(sys.argv[1])
    dist.init_process_group("gloo")
    results = {p.name: observe(p, dist.group.WORLD) for p in sorted(root.iterdir()) if p.is_dir()}
    torch.save(results, root / f"rank{dist.get_rank()}.pt")
    dist.barrier()
    dist.destroy_process_group()
