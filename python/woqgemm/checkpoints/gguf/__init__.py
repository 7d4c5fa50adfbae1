"""GGUF files, as llama.cpp reads them: their container, tensors, models and tokenizers."""
