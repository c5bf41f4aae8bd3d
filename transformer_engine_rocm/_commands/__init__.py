"""The subcommands of `python -m transformer_engine_rocm`."""
