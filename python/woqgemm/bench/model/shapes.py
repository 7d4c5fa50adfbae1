"""The models that `bench --model` knows by name, and gives seeded weights."""

from typing import Any, NamedTuple


class Shape(NamedTuple):
    file_type: str  # unless --format gives another
    config: dict[str, Any]  # transformers'


def _shape(file_type: str, model_type: str, sizes: tuple[int, ...], **more: Any) -> Shape:
    names = (
        *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
        *("num_attention_heads", "num_key_value_heads", "head_dim", "max_position_embeddings"),
    )
    config = {"model_type": model_type, "tie_word_embeddings": True}
    return Shape(file_type, config | dict(zip(names, sizes, strict=True)) | more)


# The sizes are: vocabulary, width, MLP, layers, heads, key heads, a head, context.
SHAPES = {
    "llama-3.2-1b": _shape("q4_k", "llama", (128256, 2048, 8192, 16, 32, 8, 64, 131072)),
    "qwen3-0.6b": _shape("q4_0", "qwen3", (151936, 1024, 3072, 28, 16, 8, 128, 40960)),
    "qwen3-moe-3b": _shape(
        "q4_k",
        "qwen3_moe",
        (151936, 2048, 4096, 12, 16, 4, 128, 40960),
        tie_word_embeddings=False,
        moe_intermediate_size=512,
        num_experts=64,
        num_experts_per_tok=8,
        norm_topk_prob=True,
    ),
    "qwen3.5-0.8b": _shape(
        "q4_0",
        "qwen3_5_text",
        (248320, 1024, 3584, 24, 8, 2, 256, 262144),
        linear_num_key_heads=16,
        linear_num_value_heads=16,
    ),
    "gemma-3-1b": _shape(
        "q4_0", "gemma3_text", (262144, 1152, 6912, 26, 4, 1, 256, 32768), sliding_window=512
    ),
    "phi-3-mini": _shape(
        "q4_0",
        "phi3",
        (32064, 3072, 8192, 32, 32, 32, 96, 4096),
        tie_word_embeddings=False,
        sliding_window=2047,
    ),
    # gpt-oss-20b has 24 such layers.
    "gpt-oss": _shape(
        "mxfp4",
        "gpt_oss",
        (201088, 2880, 2880, 4, 64, 8, 64, 131072),
        tie_word_embeddings=False,
        num_local_experts=32,
        num_experts_per_tok=4,
    ),
    "tiny": _shape("q8_0", "llama", (512, 256, 256, 2, 8, 2, 32, 2048)),
}
