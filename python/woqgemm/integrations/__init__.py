"""What plugs into other libraries: transformers, and serving."""
