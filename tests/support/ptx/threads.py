"""Runs a function on the threads of a few programs at once.

Threads that are at the same instruction execute it together, the earliest instruction first. They stay
together until the end of a basic block. At a barrier or a shuffle they wait for the rest of their program or
warp.
"""

import numpy as np

from tests.support.ptx import races
from tests.support.ptx.actions import COLLECTIVE, JUMPS
from tests.support.ptx.blocks import DONE
from tests.support.ptx.errors import Fault
from tests.support.ptx.memory import Request, Scratch
from tests.support.ptx.operations import LOCAL_WINDOW
from tests.support.ptx.races import WARP
from tests.support.ptx.registers import ADDRESS, BOOL, WORD, Registers


class Threads:
    """`active` is a mask of threads throughout, or None for all of them."""

    def __init__(self, kernel, programs, grid, shared_bytes, memory):
        self.kernel, self.memory, self.shared_bytes = kernel, memory, shared_bytes
        size = kernel.module.threads
        self.count = len(programs) * size
        numbers = np.arange(self.count)
        self.warps = (programs[:, None] * (size // WARP) + np.arange(size) // WARP).ravel()
        self.barriers = np.zeros(self.count, np.int64)
        self.shared_starts = numbers // size * _rounded(shared_bytes)
        self.shared = Scratch("shared", len(programs) * _rounded(shared_bytes))

        self.symbols = {"%tid.x": numbers % size, "%laneid": numbers % WARP, "%ntid.x": [size]}
        for axis, length, position in zip("xyz", grid, np.unravel_index(programs, grid, order="F")):
            self.symbols |= {f"%ctaid.{axis}": position.repeat(size), f"%nctaid.{axis}": [length]}
        self.symbols = {name: np.asarray(value, WORD) for name, value in self.symbols.items()}
        self.symbols["global_smem"] = np.zeros(1, ADDRESS)
        self.symbols |= {name: np.array([table.ctypes.data]) for name, table in kernel.tables.items()}
        local_bytes = 0
        for name, nbytes in kernel.module.locals.items():
            self.symbols[name] = local_bytes + numbers * _rounded(nbytes)
            local_bytes += self.count * _rounded(nbytes)
        self.local = Scratch("local", local_bytes)
        self.registers = Registers({})

    def run(self, arguments):
        self.call(self.kernel.module.entry, [(value, None) for value in arguments], None)
        races.check(self.shared.log, self.kernel.module.threads // WARP, "shared")

    def call(self, function, arguments, active):
        """Gives the callee's registers. Each argument is a value and its mask of undefined bits."""
        caller, self.registers = self.registers, Registers(dict(self.symbols))
        for name, argument in zip(function.parameters, arguments, strict=True):
            self.registers.write(name, *argument)
        blocks = self.kernel.blocks[function]
        positions = np.zeros(self.count, np.int32) if active is None else np.where(active, 0, DONE)
        while (ready := self.next_to_run(blocks, positions)) is not None:
            at, running = ready
            jumping = self.run_block(blocks[at], None if running.all() else running)
            positions[running] = at + 1 if at + 1 < len(blocks) else DONE
            if jumping is not False:
                positions[running if jumping is None else jumping] = blocks[at].target
        callee, self.registers = self.registers, caller
        return callee

    def next_to_run(self, blocks, positions):
        at, waiting = int(positions.min()), []
        while at != DONE:
            here, first = positions == at, blocks[at].instructions[0]
            if first.opcode in COLLECTIVE and not here.all():
                whole_program = first.opcode in ("bar", "barrier") and "warp" not in first.modifiers
                size = self.kernel.module.threads if whole_program else WARP
                here &= (here | (positions == DONE)).reshape(-1, size).all(1).repeat(size)
            if here.any():
                return at, here
            waiting.append(first.text)
            at = int(positions.min(where=positions > at, initial=DONE))
        if waiting:
            raise Fault(f"threads wait for each other for ever, at {waiting}")
        return None

    def run_block(self, block, running):
        """Gives the threads that take its jump, or False for none."""
        registers = self.registers
        for instruction, action, dying in zip(block.instructions, block.actions, block.dying):
            try:
                active = self.guarded(instruction, running)
                if instruction.opcode in JUMPS:
                    return active
                results = () if active is False else action(self, active) or ()
            except Fault as fault:
                raise type(fault)(f"{fault}, in `{instruction.text}`") from None
            for name, (value, undefined) in zip(instruction.targets, results):
                unguarded_temporary = name in block.temporaries and not instruction.guard
                registers.write(name, value, undefined, None if unguarded_temporary else active)
            for name in dying:
                registers.forget(name)
        return False

    def guarded(self, instruction, running):
        if not instruction.guard:
            return running
        holds = self.registers.read_defined(instruction.guard, BOOL, running)
        holds = holds if running is None else holds & running
        return None if holds.all() else holds if holds.any() else False

    def each(self, x, active=None):
        """An element for each active thread."""
        x = x if len(x) == self.count else x.repeat(self.count)
        return x if active is None else x[active]

    def scattered(self, x, active):
        if active is None:
            return np.ascontiguousarray(x)
        full = np.zeros(self.count, x.dtype)
        full[active] = x
        return full

    def request(self, instruction, base, offset, nbytes, active, is_shared):
        """The memory that an address is in, and the request to it."""
        is_local = "local" in instruction.modifiers
        dtype = np.dtype(np.int32) if is_shared or is_local else ADDRESS
        addresses = self.each(self.registers.read_defined(base, dtype, active), active) + int(offset, 0)
        if is_shared:
            if addresses.min() < 0 or addresses.max() + nbytes > self.shared_bytes:
                raise Fault("an access is out of bounds in shared memory")
            memory, addresses = self.shared, addresses + self.each(self.shared_starts, active)
        elif is_local or ("global" not in instruction.modifiers and addresses[0] >= LOCAL_WINDOW):
            memory, addresses = self.local, addresses.astype(ADDRESS) - LOCAL_WINDOW * (not is_local)
        else:
            memory = self.memory
        owners = self.each(self.warps, active), self.each(self.barriers, active)
        return memory, Request(instruction.text, addresses, nbytes, *owners)

    def words(self, operands, dtype, active):
        """A row of the operands' values for each active thread."""
        columns = [self.each(self.registers.read_defined(x, dtype, active), active) for x in operands]
        return np.stack(columns, 1)


def _rounded(nbytes):
    return -(-nbytes // 16) * 16
