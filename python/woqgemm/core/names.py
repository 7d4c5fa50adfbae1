"""What users call the formats, precisions and dtypes. Imports no torch."""

from woqgemm.codegen.formats import FORMATS

DEFAULT_GROUP_SIZES = {
    name: row.group_size or row.usual_group_size or None for name, row in FORMATS.items()
}
RECIPE = "4bit"  # for a whole model: each layer gets one of the formats

# Both in the order of their numbers in <woq/types.h>. A dtype maps to its name in torch.
PRECISIONS = ("auto", "exact", "int16", "int8", "bf16")
DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
# For a whole model, whatever its dtype: it loses a third of what the finest format has lost.
MODEL_PRECISION = "bf16"
