"""Cuts a function into basic blocks, with an action for each instruction."""

import itertools
from dataclasses import dataclass, field

from tests.support.ptx.actions import COLLECTIVE, JUMPS, action_of

DONE = 2**31 - 1  # the block of a thread that has returned


@dataclass
class Block:
    """Straight code. Only its first instruction can wait for other threads, and only its last can jump."""

    instructions: list
    actions: list = field(default_factory=list)  # a function of (threads, active) for each instruction
    temporaries: set = field(default_factory=set)  # registers that it writes first, and no other block names
    dying: list = field(default_factory=list)  # the temporaries that each instruction is the last to name
    target: int = DONE  # the block that its jump leads to


def blocks_of(function):
    """Raises UnknownInstruction, even for one that would never be reached."""
    code = function.instructions
    jumps = [at for at, each in enumerate(code) if each.opcode in JUMPS]
    targets = {at: function.labels[code[at].sources[0]] for at in jumps if code[at].opcode == "bra"}
    waits = [at for at, each in enumerate(code) if each.opcode in COLLECTIVE]
    starts = sorted({0, len(code), *targets.values(), *(at + 1 for at in jumps), *waits})
    blocks = [Block(code[start:end]) for start, end in itertools.pairwise(starts)]
    for block, end in zip(blocks, starts[1:]):
        block.actions = [action_of(each) for each in block.instructions]
        if end - 1 in targets:
            block.target = starts.index(targets[end - 1])
    _find_temporaries(blocks, function.result)
    return blocks


def _find_temporaries(blocks, result):
    """They needn't be kept for other threads, or for long, which saves most of the time and memory."""
    mentions, lasting = {}, {result}
    for block in blocks:
        block.dying = [[] for _ in block.instructions]
        for at, each in enumerate(block.instructions):
            read = [name.lstrip("!") for name in (*each.sources, each.guard) if name]
            for name in (*read, *each.targets):
                is_written_first = name not in read and not each.guard
                if mentions[name][0] is not block if name in mentions else not is_written_first:
                    lasting.add(name)
                mentions[name] = block, at
    for name, (block, at) in mentions.items():
        if name not in lasting:
            block.temporaries.add(name)
            block.dying[at].append(name)
