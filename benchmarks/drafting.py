"""Decoding with drafts over decoding without: correcting a pasted page, and writing freely.

    python benchmarks/drafting.py MODEL [--format int8] [--draft context]

The two take turns, after a first run with drafts that records their programs.
It takes `woqgemm generate`'s options for a model.
"""

import argparse
import statistics
import time
from pathlib import Path

from woqgemm.cli import _answering
from woqgemm.cli._model_options import add_model_arguments, load
from woqgemm.serving.answer import Request

PAGE = """\
The harbour town wakes early. Before the sun is up, the fishing boats have allready left, and \
the bakery on the corner has sold its first loaves. By eight the market square is full of stalls, \
where farmers from the hills sell cheese, honey and vegtables. Children walk to school along the \
old sea wall, and stop to watch the ferry come in.

In the afternoon the wind usualy turns, and the boats come home. The catch is weighed on the quay, \
packed in ice, and loaded onto trucks that reach the capital by night. What is left goes to the \
three restaurants by the water, which change there menus every day.

The town has changed less than its neighbours. The railway never came, and the new road passes ten \
miles inland. Some people regret this, because the young often leave to find work. Others beleive \
that it has saved the place, and that the visitors who do make the journey come \
for that very reason."""
TASKS = {
    "correcting a page": f"Correct the spelling in this text, and change nothing else:\n\n{PAGE}",
    "writing a story": "Write a short story about a lighthouse keeper.",
    "explaining": "Explain how vaccines work.",
}


def decode(scheduler, chat, count):
    """Tokens a second after the first, tokens a step, and the text."""
    times, pieces = [], []

    def note(delta):
        if delta.error:
            raise SystemExit(delta.error)
        times.append(time.perf_counter())
        pieces.append(delta.parts.content)

    settings = {"do_sample": False}
    scheduler.waiting.append(Request(chat.tokens, note, count, settings, history=chat.history))
    steps = sum(1 for _ in iter(scheduler.step, False))
    return (len(times) - 1) / (times[-1] - times[0]), (len(times) - 1) / steps, pieces


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_arguments(parser)
    _answering.add_draft_argument(parser)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=200)
    parser.add_argument("--page", type=Path, help="a text to correct, in place of the built-in one")
    args = parser.parse_args()
    if args.page:
        TASKS["correcting a page"] = TASKS["correcting a page"].replace(PAGE, args.page.read_text())
    model, tokenizer = load(args)
    drafting = _answering.start(args, model, tokenizer, remembers=False)
    args.draft = "none"
    plain = _answering.start(args, model, tokenizer, remembers=False)
    print(
        "task                tokens  none/s  drafts/s  ratio  tokens/step  same tokens  first run/s"
    )
    for name, text in TASKS.items():
        chat = _answering.prompts_of(plain).chat([{"role": "user", "content": text}])
        first = decode(drafting, chat, args.tokens)[0]
        rounds = [
            [decode(s, chat, args.tokens) for s in (plain, drafting)] for _ in range(args.rounds)
        ]
        speeds = [statistics.median(run[0] for run in runs) for runs in zip(*rounds, strict=True)]
        ratio = statistics.median(ours[0] / theirs[0] for theirs, ours in rounds)
        (_, _, expected), (_, yielded, found) = rounds[0]
        pairs = enumerate(zip(expected, found, strict=False))
        same = next((at for at, (a, b) in pairs if a != b), len(expected))
        print(
            f"{name:18}  {len(expected):6}  {speeds[0]:6.1f}  {speeds[1]:8.1f}  {ratio:5.2f}  "
            f"{yielded:11.2f}  {same:11}  {first:11.1f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
