"""The attention of today's models: what `report` times, and whose routes docs/amd.md lists."""

from dataclasses import replace

from .workload import Workload

_DOCUMENTS = (4096, 2048, 1024, 704, 320)
_LLAMA = Workload(batch=1, seq_len=8192, heads=32, kv_heads=8)
_MLA = Workload(batch=1, seq_len=8192, head_dim=192, v_head_dim=128)
_GPT_OSS = Workload(batch=1, seq_len=4096, heads=64, kv_heads=8, head_dim=64, sinks=True)
_GEMMA = Workload(batch=1, seq_len=8192, kv_heads=8, head_dim=256)


def _packed(call: Workload) -> Workload:
    return replace(call, packed=_DOCUMENTS, batch=Workload.batch, seq_len=Workload.seq_len)


MODELS = {
    "Llama": _LLAMA,
    "Llama, packed": _packed(_LLAMA),
    "Llama, past 2 GiB": replace(_LLAMA, batch=8, heads=64),
    "MLA": _MLA,
    "MLA, packed": _packed(_MLA),
    "GPT-OSS": _GPT_OSS,
    "GPT-OSS, window": replace(_GPT_OSS, window=127),
    "Gemma": _GEMMA,
    "Gemma, window": replace(_GEMMA, window=1023),
    "Phi-3": Workload(batch=1, seq_len=4096, heads=32, head_dim=96),
    "BERT": Workload(32, 512, head_dim=64, non_causal=True, padding_mask=True, dropout=0.1),
}


def shrunk(call: Workload, factor: int) -> Workload:
    """With that many times fewer heads and tokens, for a device that is no GPU."""
    if call.packed:
        call = replace(call, packed=tuple(length // factor for length in call.packed))
    else:
        call = replace(call, batch=min(call.batch, 2), seq_len=call.seq_len // factor)
    return replace(
        call,
        heads=max(call.heads // factor, 1),
        kv_heads=call.kv_heads and max(call.kv_heads // factor, 1),
        window=call.window and call.window // factor,
    )
