"""Settings of a process that trains on CPUs. They change its speed and not its results."""

# glibc reads its settings when a process starts, and oneDNN before its first product.
ALLOCATOR_ENVIRONMENT = {
    # By default glibc maps each large tensor afresh, and the kernel then zeroes it page by page.
    "GLIBC_TUNABLES": ":".join(
        f"glibc.malloc.{setting}"
        for setting in ("arena_max=1", "mmap_max=0", f"trim_threshold={1 << 40}", "hugetlb=1")
    ),
    # oneDNN keeps a kernel for each shape of product, and every micro-batch has shapes of its own.
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "256",
}


def use_fastest_matmul() -> bool:
    """On AMD processors with AVX-512, send float32 products to oneDNN, which is twice as fast there as MKL.

    torch's only switch for that also lets oneDNN round the factors to bfloat16, which it does only
    with Intel's AMX. A product that such rounding would spoil confirms that it does not.
    """
    import torch  # not at the top: the processes that only start workers have no use for it

    features = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
    # Only AMD's processors have SSE4a.
    if not (features.get("avx512_f") and features.get("sse4a")):
        return False
    matmul = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before, matmul.fp32_precision = matmul.fp32_precision, "bf16"
    needs_every_bit = torch.full((512, 512), 1 + 2.0**-23)
    exact = torch.equal(needs_every_bit @ torch.eye(512), needs_every_bit)
    if not exact:
        matmul.fp32_precision = before
    return exact
