"""A conformance suite for any backend that ``torch.distributed.init_process_group`` accepts.

It imports torch and nothing of c10dplug, so it cannot share a bug with the framework. Run it with ``c10dplug conform``.
"""
