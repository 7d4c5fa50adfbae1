"""The contenders that are transformers models, timed through `generate` or an encoder's call."""

import os
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from torch._dynamo.utils import counters
from torch._inductor import config as inductor_config
from torch._inductor import cpu_vec_isa

from woqgemm.bench.model import seeded
from woqgemm.bench.model.request import TOKENS_A_TURN, Request
from woqgemm.hf.pretrained import from_pretrained
from woqgemm.measuring.timing import Unavailable
from woqgemm.models import WoqLinear
from woqgemm.models.experts import WoqExperts


class _Clock:
    """A streamer. Its first time is the prompt's."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


class _Transformer:
    note, compiles, token_bytes = "", False, 0

    def __init__(self, model: Any, request: Request) -> None:
        self._model, self._request = model, request
        self._tokens = torch.empty(0)
        self._cache: dict[str, Any] = {}  # under the name that this transformers has for it

    def _generate(self, tokens: torch.Tensor, count: int, **options: Any) -> Any:
        output = self._model.generate(
            tokens,
            attention_mask=torch.ones_like(tokens),
            max_new_tokens=count,
            do_sample=False,
            eos_token_id=None,
            return_dict_in_generate=True,
            **options,
        )
        self._tokens = output.sequences
        self._cache = {k: v for k, v in output.items() if isinstance(v, transformers.Cache)}
        return output

    def _new_cache(self) -> dict[str, Any]:
        return {}

    def prefill(self, prompts: list[list[int]]) -> float:
        tokens, self._cache = torch.tensor(prompts), self._new_cache()
        start = time.perf_counter()
        if self._request.decodes:
            result = self._generate(tokens, 1, output_logits=True, **self._cache).logits[0]
        else:
            with torch.no_grad():
                result = self._model(tokens, attention_mask=_padding(tokens))[0]
        seconds = time.perf_counter() - start
        if not result.isfinite().all():
            raise ValueError("its results are not finite")
        return seconds

    def decode(self, tokens: list[int]) -> float:
        clock, self._tokens[:, -1] = _Clock(), torch.tensor(tokens)
        self._generate(self._tokens, 1 + TOKENS_A_TURN, streamer=clock, **self._cache)
        return (clock.times[-1] - clock.times[1]) / TOKENS_A_TURN


def _padding(tokens: torch.Tensor) -> torch.Tensor:
    """Sentences that were sorted by length, as sentence-transformers does: a little is padding."""
    count, length = tokens.shape
    return (torch.arange(length) < torch.linspace(length, 0.75 * length, count)[:, None]).long()


def _set_up(threads: int) -> None:
    torch.set_num_threads(threads)
    inductor_config.compile_threads = 1  # no worker processes beside the timings
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def _float_model(request: Request, dtype: torch.dtype) -> Any:
    if request.is_seeded:
        return seeded.dense(request.config, dtype)
    if request.model.lower().endswith(".gguf") or "quantization_config" in request.config:
        raise Unavailable("it needs a float checkpoint")
    kind = transformers.AutoModelForCausalLM if request.decodes else transformers.AutoModel
    return kind.from_pretrained(request.model, dtype=dtype, use_safetensors=True)


def token_bytes(model: Any) -> int:
    """Of the quantized weights that one token reads."""
    total = 0
    embeddings = [module for module in model.modules() if isinstance(module, torch.nn.Embedding)]
    tables = {table for embedding in embeddings for table in embedding.children()}  # untied ones
    for module in model.modules():
        if isinstance(module, WoqLinear) and module not in tables:
            total += module.packed.nbytes
        elif isinstance(module, WoqExperts):
            total += module.packed.nbytes * model.config.num_experts_per_tok // module.num_experts
    return total


class Ours(_Transformer):
    def __init__(self, request: Request, compiles: bool, group: Any = None) -> None:
        _set_up(request.threads if group is None else request.threads // group.size())
        options: dict[str, Any] = {
            "format": request.format,
            "precision": request.precision,
            "dtype": request.dtype and getattr(torch, request.dtype),
            "process_group": group,
            "compile": compiles or None,
        }
        given = {name: value for name, value in options.items() if value is not None}
        if request.group_size != "auto":
            given["group_size"] = request.group_size
        model = from_pretrained(request.model, **given)
        # An encoder is timed without its head. AutoModel may need a pooler that the file lacks.
        super().__init__(model if request.decodes else model.base_model, request)
        self.compiles = compiles
        if request.decodes and group is None:
            self.token_bytes = token_bytes(model)


class Rank(Ours):
    """One of the processes that share a model. They meet through a file."""

    def __init__(self, request: Request, meeting: Path, size: int, rank: int) -> None:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        distributed = torch.distributed
        distributed.init_process_group("gloo", meeting.as_uri(), world_size=size, rank=rank)
        super().__init__(request, False, distributed.group.WORLD)


def _require_vector_code() -> None:
    if not cpu_vec_isa.pick_vec_isa():
        raise Unavailable("Inductor's vector probe failed, so it would emit scalar code")
    inductor_config.freezing = True


class Float(_Transformer):
    """Compiled, it is frozen, which lets oneDNN pack its weights once."""

    def __init__(self, request: Request, dtype: str, compiles: bool) -> None:
        _set_up(request.threads)
        model = _float_model(request, getattr(torch, dtype))
        if compiles:
            _require_vector_code()
            model.compile(dynamic=False)
        super().__init__(model, request)
        self.compiles = compiles


class Torchao(_Transformer):
    """Inductor's GEMM template needs frozen weights and fixed shapes, and so a static cache."""

    compiles = True

    def __init__(self, request: Request) -> None:
        if request.format not in ("int8", None) or request.group_size not in ("auto", None):
            raise Unavailable("it is timed in per-channel int8 only")
        from torchao.quantization import Int8WeightOnlyConfig, quantize_

        _set_up(request.threads)
        _require_vector_code()
        model = _float_model(request, torch.bfloat16)
        head = model.get_output_embeddings()
        head.weight = torch.nn.Parameter(head.weight.data)  # untied
        quantize_(model, Int8WeightOnlyConfig())
        model.compile(mode="max-autotune", dynamic=False)
        super().__init__(model, request)
        self._static = transformers.StaticCache(model.config, max_cache_len=request.capacity)

    def _new_cache(self) -> dict[str, Any]:
        self._static.reset()
        return {"past_key_values": self._static}

    def decode(self, tokens: list[int]) -> float:
        seconds = super().decode(tokens)
        self.note = f"{counters['inductor']['cpp_templated_kernel_counter']} template kernels"
        return seconds
