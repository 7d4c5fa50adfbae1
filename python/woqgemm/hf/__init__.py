"""woqgemm inside transformers."""
