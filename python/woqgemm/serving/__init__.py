"""Answers requests, for the commands `generate`, `chat` and `serve`.

`scheduler` is the decoding loop that they share, and `app` speaks OpenAI's protocol over it.
transformers' own server loads its models by name, so it cannot be handed ours.
"""
