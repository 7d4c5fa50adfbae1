"""The critical path of one decoded token on machines with many cores. Modelled, not measured.

    python benchmarks/critical_path.py MODEL [--cores 1,32,64] [--machine epyc-96]

The model's own programs go through the planner's simulation. It counts cycles of work and of
handing work over, and knows nothing of contention for memory, which bounds a real machine sooner.
"""

import argparse
from collections import Counter
from unittest import mock

import torch

import woqgemm
from woqgemm.program import native
from woqgemm.tuning.problem import MACHINES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model")
    parser.add_argument("--cores", default="1,32,64")
    parser.add_argument("--machine", default="epyc-96", choices=MACHINES)
    parser.add_argument("--context", type=int, default=512, help="tokens in the cache")
    args = parser.parse_args()
    whole, run = MACHINES[args.machine], native.run
    steps: dict[int, list[tuple[str, int, float]]] = {int(n): [] for n in args.cores.split(",")}

    def model_and_run(calls: list[int]) -> None:
        for cores, found in steps.items():
            parts = {n: -(-whole.get(n, 1) * cores // whole["cores"]) for n in ("nodes", "domains")}
            found += native.model_steps(calls, whole | parts | {"cores": cores})
        run(calls)

    model = woqgemm.from_pretrained(args.model)
    with torch.no_grad():
        cache = model(torch.ones((1, args.context), dtype=torch.int64), logits_to_keep=1)[1]
        token = torch.ones((1, 1), dtype=torch.int64)
        model(token, past_key_values=cache)
        with mock.patch.object(native, "run", model_and_run):
            model(token, past_key_values=cache)

    print("modelled, not measured: thousands of cycles, and the fewest to the most threads")
    first = sum(cycles for *_, cycles in next(iter(steps.values())))
    for cores, found in steps.items():
        total: Counter[str] = Counter()
        for kind, _, cycles in found:
            total[kind] += round(cycles)
        serial = sum(cycles for _, threads, cycles in found if threads == 1)
        print(
            f"{cores} cores: {total.total() / 1e3:,.0f}, {first / total.total():.1f}x the first; "
            f"{serial / total.total():.1%} in steps of one thread"
        )
        for kind, cycles in total.most_common():
            used = [threads for own, threads, _ in found if own == kind]
            print(f"  {kind:10} {cycles / 1e3:9,.0f}  {min(used)} to {max(used)} threads")


if __name__ == "__main__":
    main()
