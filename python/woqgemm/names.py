"""What users call the formats, precisions and dtypes. Imports no torch."""

DEFAULT_GROUP_SIZES = {"int8": None, "int4": 128, "mxfp4": 32, "nf4": 64}

# Both in the order of their numbers in <woq/types.h>. A dtype maps to its name in torch.
PRECISIONS = ("auto", "exact", "int16", "int8", "bf16")
DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
