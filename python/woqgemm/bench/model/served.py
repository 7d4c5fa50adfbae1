"""`woqgemm serve` as a contender: the command itself, and clients that stream over HTTP."""

import json
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

from woqgemm.bench.model.request import TOKENS_A_TURN, Request
from woqgemm.core.names import DTYPES

_ANSWER_TOKENS = 4 * TOKENS_A_TURN


class Served:
    """A turn asks anew, and the server has kept the prompts' caches. Only the time in which all the
    clients are getting tokens counts. Drafts are off, since a seeded model repeats itself.
    """

    note, compiles, token_bytes = "", False, 0

    def __init__(self, request: Request) -> None:
        options = {
            "format": request.format,
            "group-size": None if request.group_size == "auto" else request.group_size or 0,
            "dtype": {name: short for short, name in DTYPES.items()}.get(request.dtype or ""),
            "precision": request.precision,
            "threads": request.threads,
            "slots": request.batch,
            "context": request.capacity,
            "draft": "none",
            "port": 0,
        }
        command = [sys.executable, "-m", "woqgemm", "serve", request.model]
        command += [f"--{name}={value}" for name, value in options.items() if value is not None]
        server = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        assert server.stderr is not None
        line = ""
        for line in server.stderr:
            if port := re.search(r"^Serving .*:(\d+)/v1$", line):
                self.server, self._port = server, int(port[1])
                return
        raise ValueError(line.removeprefix("woqgemm: error: "))

    def _ask(self, prompt: list[int], count: int) -> list[float]:
        """When each piece of the answer came."""
        body = {"prompt": prompt, "max_tokens": count, "temperature": 0, "stream": True}
        body["ignore_eos"] = True
        with closing(HTTPConnection("127.0.0.1", self._port)) as connection:
            headers = {"Content-Type": "application/json"}
            connection.request("POST", "/v1/completions", json.dumps(body), headers)
            lines = connection.getresponse()
            return [time.perf_counter() for line in lines if b'"finish_reason": null' in line]

    def _ask_all(self, prompts: list[list[int]], count: int) -> list[list[float]]:
        with ThreadPoolExecutor(len(prompts)) as clients:
            return list(clients.map(self._ask, prompts, [count] * len(prompts)))

    def prefill(self, prompts: list[list[int]]) -> float:
        self._prompts, start = prompts, time.perf_counter()
        self._ask_all(prompts, 1)
        return time.perf_counter() - start

    def decode(self, tokens: list[int]) -> float:
        self._prompts = [[*old, token] for old, token in zip(self._prompts, tokens, strict=True)]
        answers = self._ask_all(self._prompts, _ANSWER_TOKENS)
        start, end = max(times[0] for times in answers), min(times[-1] for times in answers)
        times = [at for at in answers[0] if start <= at <= end][1:]
        if len(times) < 2:
            raise ValueError("the clients were never all decoding at once; use fewer")
        return (times[-1] - times[0]) / (len(times) - 1)
