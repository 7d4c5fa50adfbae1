"""`woqgemm serve`: `app` speaks OpenAI's protocol, and `batching` runs the requests together.

transformers' own server loads its models by name, so it cannot be handed ours.
"""
