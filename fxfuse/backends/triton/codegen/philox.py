"""The Triton text of the `philox` primitive. `tl.philox` takes two instructions for each product, not one."""

from fxfuse.ir.philox import KEY_STEPS, MULTIPLIERS, ROUNDS

PHILOX = f"""@triton.jit
def philox(seed, offset, group, word, groups, threads):
    # The bits that eager's dropout draws. Each of its threads takes `groups` groups of four in a turn.
    group, groups, threads = group.to(tl.uint64), groups.to(tl.uint64), threads.to(tl.uint64)
    counter = (offset.to(tl.uint64) >> 2) + group // groups // threads * groups + group % groups
    a, b, c = counter.to(tl.uint32), (counter >> 32).to(tl.uint32), (group // groups % threads).to(tl.uint32)
    d, key0, key1 = c * 0, seed.to(tl.uint32), (seed >> 32).to(tl.uint32)
    for _ in tl.static_range({ROUNDS}):
        p, q = c.to(tl.uint64) * {MULTIPLIERS[1]:#x}, a.to(tl.uint64) * {MULTIPLIERS[0]:#x}
        a, c = (p >> 32).to(tl.uint32) ^ b ^ key0, (q >> 32).to(tl.uint32) ^ d ^ key1
        b, d = p.to(tl.uint32), q.to(tl.uint32)
        key0, key1 = key0 + {KEY_STEPS[0]:#x}, key1 + {KEY_STEPS[1]:#x}
    return tl.where(word < 2, tl.where(word == 0, a, b), tl.where(word == 2, c, d)).to(tl.int64)
"""
