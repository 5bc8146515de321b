"""The KV cache write, as a NumPy scatter, which has the least overhead for a few tokens. Slots are already checked."""

from infiniops.backend import Call
from infiniops.ops.write_kv_cache import WriteKVCache

from .jit import BITS


def write_kv_cache(call: Call, operands: WriteKVCache) -> None:
    slots = operands.slots.numpy()
    kept = slots >= 0
    place = divmod(slots[kept], operands.key_cache.shape[1])
    for new, target in zip(operands.rows(), operands.targets(), strict=True):
        bits = BITS[target.itemsize]
        target.view(bits).numpy()[place] = new.view(bits).numpy()[kept]
