"""What a backend may claim beyond the core. A claimed capability has to work."""

CAPABILITIES = {
    "p2p": "send and receive, alone and in `batch_isend_irecv`",
    "tags": "messages meet the receive that has their tag",
    "any-source": "a receive that names no sender",
    "concurrent-p2p": "independent `isend` and `irecv` outside a batch make progress in any order",
    "coalescing": "`_coalescing_manager(device=...)`, and one work for a batch",
    "abort": "`abort()` ends every wait of the group",
    "errors": "timeouts, `set_timeout`, `get_error`, `get_future_result`, and remote errors that name the rank",
    "agreement": "ranks that make different calls are noticed, which many libraries leave undefined",
    "mem-allocator": "`mem_allocator` and `allocate_tensor`",
    "symmetric-memory": "`_symmetric_memory`: buffers of peers, signals, and the all-reduces and matmuls of `symm_mem`",
    "sparse": "all-reduce of sparse tensors",
    "allgather-coalesced": "`all_gather_coalesced`, which takes lists of lists",
    "gather-single": "`gather_single`, which is new in torch 2.14",
    "split": "`split_group`",
    "reconfigure": "`enable_reconfigure` and `_reconfigure`, which are new in torch 2.14",
    "shrink": "`shrink_group`",
    "completion-hooks": "completion hooks and `_wait_for_pending_works`",
    "monitored-barrier": "`monitored_barrier`, which torch offers for CPU tensors",
    "stream-order": "operations follow the device's streams. On a device that has them, every backend is held to this",
    "streams": "calls and waits only order streams, so that the host runs ahead and graphs can be captured",
}
