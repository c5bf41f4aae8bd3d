"""The `ck-v2` and `ck-v3` backends. Only what builds their images is Python."""
