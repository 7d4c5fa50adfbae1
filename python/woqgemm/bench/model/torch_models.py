"""The contenders that are transformers models: ours, torchao's, and the float one."""

import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import transformers
from torch._dynamo.utils import counters
from torch._inductor import config as inductor_config
from torch._inductor import cpu_vec_isa
from torch._inductor.codecache import PyCodeCache

from woqgemm.bench.model import seeded
from woqgemm.bench.model.request import Request
from woqgemm.integrations.pretrained import from_pretrained
from woqgemm.measuring.timing import Unavailable
from woqgemm.models import WoqLinear, decode, decode_llama
from woqgemm.models.experts import WoqExperts


class _Transformer:
    compiles, _note = False, ""

    def __init__(self, model: Any, decoder: decode.Decoder, request: Request) -> None:
        self.config = model.config.get_text_config().to_dict()
        self._model, self._decoder, self._capacity = model, decoder, request.capacity
        context = self.config.get("max_position_embeddings") or self.config.get("n_positions")
        if request.capacity > (context or request.capacity):
            raise ValueError(
                f"the prompt and the answer need {request.capacity} tokens; the model takes "
                f"{context}, so lower --prompt-tokens"
            )

    @property
    def note(self) -> str:
        return self._note

    def start(self, prompt: Sequence[int]) -> Any:
        return self._decoder.start(torch.tensor([prompt]), self._capacity)[0].numpy()

    def step(self, token: int) -> Any:
        return self._decoder.step(torch.tensor([[token]]))[0].numpy()


def _set_up(request: Request) -> None:
    torch.set_num_threads(request.threads)
    inductor_config.compile_threads = 1  # no worker processes beside the timings
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def _float_model(request: Request, dtype: torch.dtype) -> Any:
    if request.shape:
        return seeded.dense(request.shape, dtype)
    if request.model.lower().endswith(".gguf") or hasattr(
        transformers.AutoConfig.from_pretrained(request.model), "quantization_config"
    ):
        raise Unavailable("it needs a float checkpoint")
    return transformers.AutoModelForCausalLM.from_pretrained(
        request.model, dtype=dtype, use_safetensors=True
    )


def _our_kernels(source: str) -> list[str]:
    """The names of those in a module that Inductor generated."""
    kernels = re.findall(r"^(\w+) = async_compile\.cpp_pybinding\((.*?)'''\)", source, re.M | re.S)
    return [name for name, code in kernels if "WoqJob job" in code]


class Ours(_Transformer):
    def __init__(self, request: Request, compiles: bool) -> None:
        _set_up(request)
        if request.shape:
            model = seeded.quantized(request.shape, request)
        else:
            model = from_pretrained(
                request.model,
                request.format,
                group_size=request.group_size,
                precision=request.precision,
                dtype=getattr(torch, request.dtype),
            )
        if not model.can_generate() or model.config.is_encoder_decoder:
            raise ValueError(f"{request.model} is a {type(model).__name__}, not a decoder of text")
        decoder = decode.decoder_for(model, request.capacity, compile=compiles)
        super().__init__(model, decoder, request)
        self.compiles = compiles
        self._note = f"groups of {request.group_size}" if request.group_size else "per channel"

    @contextmanager
    def timing_products(self) -> Iterator[list[float]]:
        """Collects the seconds of each quantized product, with whatever is fused into it."""
        seconds: list[float] = []

        def timed(function: Callable[..., Any]) -> Callable[..., Any]:
            def call(*args: Any, **kwargs: Any) -> Any:
                start = time.perf_counter()
                result = function(*args, **kwargs)
                seconds.append(time.perf_counter() - start)
                return result

            return call

        with ExitStack() as stack:
            for module in PyCodeCache.modules:
                for name in _our_kernels(Path(module.__file__ or "").read_text()):
                    stack.enter_context(patch.object(module, name, timed(getattr(module, name))))
            # A compiled graph guards on the modules in it, so only those outside may be touched.
            eager = self._model.modules() if not self.compiles else ()
            if self.compiles and isinstance(self._decoder, decode_llama.LlamaDecoder):
                eager = [self._model.lm_head]
            for layer in eager:
                if isinstance(layer, WoqLinear | WoqExperts):
                    stack.enter_context(patch.object(layer, "forward", timed(layer.forward)))
            yield seconds


class Float(_Transformer):
    def __init__(self, request: Request, dtype: str) -> None:
        _set_up(request)
        model = _float_model(request, getattr(torch, dtype))
        super().__init__(model, decode.ForwardDecoder(model), request)


class Torchao(_Transformer):
    """It gets our loop and our attention, which are faster than transformers' own.

    Inductor's GEMM template needs frozen weights, so each layer is compiled by itself.
    """

    compiles = True

    def __init__(self, request: Request) -> None:
        if request.format != "int8" or request.group_size:
            raise Unavailable("it is timed in per-channel int8 only")
        from torchao.quantization import Int8WeightOnlyConfig, quantize_

        _set_up(request)
        if not cpu_vec_isa.pick_vec_isa():
            raise Unavailable("Inductor's vector probe failed, so it would emit scalar code")
        model = _float_model(request, torch.bfloat16)
        if not decode_llama.fits(model, request.capacity):
            raise Unavailable("it is timed on models of Llama's kind only")
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.data)  # untied
        quantize_(model, Int8WeightOnlyConfig())
        inductor_config.freezing = True
        dynamo = torch._dynamo.config
        dynamo.recompile_limit = dynamo.accumulated_recompile_limit = 4 * len(model.model.layers)
        stages = {
            name: torch.compile(stage, mode="max-autotune", dynamic=False, fullgraph=True)
            for name, stage in vars(decode_llama.Stages()).items()
        }
        decoder = decode_llama.LlamaDecoder(model, decode_llama.Stages(**stages))
        super().__init__(model, decoder, request)

    @property
    def note(self) -> str:
        return f"{counters['inductor']['cpp_templated_kernel_counter']} template kernels"
