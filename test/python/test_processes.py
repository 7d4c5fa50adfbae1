"""Threads, forks, and what the environment allows."""

import os
import pickle
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from compiling import compiled, start_afresh
from reference import FORMATS, assert_linear_close
from weights import random_weight

from woqgemm import WoqLinear, woq_linear


def run_python(code, *arguments, **environment):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    done = subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("m", [1, 40])
def test_the_bits_do_not_depend_on_the_thread_count(format, m, prepare, restore_threads):
    weight = prepare(random_weight(format, 200, 2048))
    x = torch.randn(m, 2048, dtype=torch.bfloat16)
    results = []
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        results.append(woq_linear(x, weight))
    assert all(torch.equal(y, results[0]) for y in results)


eager_and_compiled = pytest.mark.parametrize(
    "mode", ["eager", pytest.param("compiled", marks=pytest.mark.slow)]
)


@eager_and_compiled
@pytest.mark.parametrize("format", FORMATS)
def test_eight_threads_share_one_layer(format, mode):
    layer = WoqLinear(random_weight(format, 64, 256))
    if mode == "compiled":
        start_afresh()
        layer = compiled(layer, dynamic=True)
    inputs = [torch.randn(1 + i, 256, dtype=torch.bfloat16) for i in range(8)]
    serial = [layer(x) for x in inputs]

    def count_wrong(i):
        wrong = 0
        for _ in range(1000):
            wrong += not torch.equal(layer(inputs[i]), serial[i])
            inputs[i] @ inputs[i].T
        return wrong

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(count_wrong, range(8))) == [0] * 8


def test_the_process_has_one_openmp_runtime():
    maps = run_python(  # other tests import libraries that bring their own
        """
        import torch, woqgemm

        woqgemm.woq_linear(torch.randn(64, 512), woqgemm.quantize(torch.randn(512, 512), "int8"))
        print(open("/proc/self/maps").read().strip())
        """
    )
    files = {line.split()[-1] for line in maps.splitlines()}
    runtimes = [f for f in files if Path(f).name.startswith(("libgomp", "libomp", "libiomp"))]
    assert len(runtimes) == 1, runtimes


@eager_and_compiled
def test_fewer_threads_than_asked_for_one_cpu_and_a_fork(mode):
    run_python(
        """
        import os, signal, sys, torch, woqgemm

        weights = [woqgemm.quantize(torch.randn(512, 1024), f) for f in sys.argv[2:]]
        weights += [w.pack() for w in weights]
        inputs = [torch.randn(m, 1024).bfloat16() for m in (1, 40)]

        def products():
            return [woqgemm.woq_linear(x, w) for x in inputs for w in weights]

        if sys.argv[1] == "compiled":
            products = torch.compile(products, backend="woqgemm", fullgraph=True)

        def results():  # as lists: torch's own parallel loops hang after a fork
            return [y.tolist() for y in products()]

        torch.set_num_threads(1)
        serial = results()
        torch.set_num_threads(8)
        assert results() == serial
        if os.fork() == 0:
            signal.alarm(120)
            os._exit(results() != serial)
        assert os.wait()[1] == 0, "the child hung or was wrong"
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        assert results() == serial
        """,
        mode,
        *FORMATS,
        OMP_THREAD_LIMIT="3",
    )


def test_a_layer_saved_under_one_isa_loads_under_another(tmp_path):
    weights = [random_weight(format, 24, 96) for format in FORMATS]
    x = torch.randn(3, 96, dtype=torch.bfloat16)
    path = tmp_path / "layers.pickle"
    path.write_bytes(pickle.dumps((x, weights, [WoqLinear(weight) for weight in weights])))
    run_python(
        """
        import pathlib, pickle, sys

        path = pathlib.Path(sys.argv[1])
        x, weights, layers = pickle.loads(path.read_bytes())
        path.write_bytes(pickle.dumps([(f(x), w.pack()) for f, w in zip(layers, weights)]))
        """,
        path,
        WOQGEMM_ISA="portable",
    )
    for weight, (y, packed) in zip(weights, pickle.loads(path.read_bytes()), strict=True):
        assert_linear_close(y, x, weight)
        assert torch.equal(packed.data, weight.pack().data)


def test_help_lists_the_commands_without_loading_torch():
    output = run_python(
        """
        import sys
        from woqgemm.cli.main import main

        try:
            main(["--help"])
        finally:
            assert "torch" not in sys.modules
        """
    )
    assert "info" in output


def test_quantizing_a_model_shrinks_the_process_and_peaks_near_one_layer():
    output = run_python(
        """
        import pathlib, re, torch, woqgemm

        def mebibytes(field):
            status = pathlib.Path("/proc/self/status").read_text()
            return int(re.search(field + r":\\s*(\\d+)", status)[1]) // 1024

        woqgemm.quantize_model(torch.nn.Linear(1024, 1024))
        model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(48)))
        before = mebibytes("VmRSS")
        woqgemm.quantize_model(model)
        print(mebibytes("VmHWM") - before, before - mebibytes("VmRSS"))
        """
    )
    growth, freed = map(int, output.split())
    assert growth <= 12  # a layer is 4 MiB
    assert freed >= 125  # of 192 MiB, 48 remain
