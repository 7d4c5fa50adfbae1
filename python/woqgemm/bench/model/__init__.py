"""`woqgemm bench --model`: `race` runs each contender in a `worker` process."""
