"""Loads and stores of vectors. None touches a byte that belongs to a lane which is switched off."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from fxfuse.backends.llvm.codegen.builder import Builder, Val, constant, integers, suffix, type_of
from fxfuse.backends.llvm.cpu import MOST_LANES, SHUFFLED, InstructionSet, Stretch
from fxfuse.ir.sizes import power_of_two_above

LONGEST_ACCESS = (
    MOST_LANES * SHUFFLED * 8
)  # bytes: the most lanes, at the greatest stride, of the widest type
ZEROS = Val("@zeros", "ptr")
GLOBAL_ZEROS = f"@zeros = private constant [{LONGEST_ACCESS} x i8] zeroinitializer, align 64"
_BYTES = {"i8": 1, "i16": 2, "i32": 4, "float": 4, "i64": 8, "double": 8}
# Copies each run of elements whose bits are set. Adding its lowest bit carries a run away.
_COPY_LANES = """declare i64 @llvm.cttz.i64(i64, i1)
declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)
define private void @copy_lanes(ptr %to, ptr %from, i64 %mask, i64 %size) noinline #0 {
entry:
  br label %test
test:
  %left = phi i64 [%mask, %entry], [%rest, %run]
  %is_done = icmp eq i64 %left, 0
  br i1 %is_done, label %done, label %run
run:
  %first = call i64 @llvm.cttz.i64(i64 %left, i1 false)
  %lowest = shl i64 1, %first
  %carried = add i64 %left, %lowest
  %rest = and i64 %left, %carried
  %end = call i64 @llvm.cttz.i64(i64 %carried, i1 false)
  %count = sub i64 %end, %first
  %bytes = mul i64 %count, %size
  %skipped = mul i64 %first, %size
  %target = getelementptr i8, ptr %to, i64 %skipped
  %source = getelementptr i8, ptr %from, i64 %skipped
  call void @llvm.memcpy.p0.p0.i64(ptr %target, ptr %source, i64 %bytes, i1 false)
  br label %test
done:
  ret void
}"""


@dataclass(frozen=True)
class Place:
    """Where an access goes, and which of its lanes take part."""

    pointer: Val  # to the first lane's element, or with no `stride`, one for each lane
    element: str
    lanes: int
    stride: int | None
    condition: Val | None = None  # for all lanes at once
    mask: Val | None = None
    count: int | None = None  # the mask is just so many lanes from the first


class Accesses:
    """An access that is switched off reads zeros, or writes to the stack. So it needs no branch."""

    def __init__(self, b: Builder, instructions: InstructionSet) -> None:
        self.b, self.instructions = b, instructions
        self._dump: Val | None = None

    def can_mask(self, element: str) -> bool:
        narrowest = self.instructions.narrowest_masked
        return narrowest is not None and _BYTES[element] >= narrowest

    def load(self, place: Place) -> Val:
        b, element, lanes, stride = self.b, place.element, place.lanes, place.stride
        if not lanes or (stride == 1 and not place.mask):
            return b.load(self.or_else(place, place.pointer, is_load=True), element, lanes)
        if stride == 1:
            return self.load_some(self.or_else(place, place.pointer, is_load=True), place)
        if stride and abs(stride) <= SHUFFLED and not place.mask:
            return self.load_and_thin(place, stride)
        if stride and 0 < stride <= SHUFFLED and place.mask and self.can_mask(element):
            off = constant(0, "i1", lanes)
            spread = b.shuffle(
                place.mask, off, (lanes if n % stride else n // stride for n in range(lanes * stride))
            )
            wide = self.load(Place(place.pointer, element, lanes * stride, 1, place.condition, spread))
            return b.shuffle(wide, wide, range(0, wide.lanes, stride))
        return self.gather(place)

    def load_if_consecutive(self, place: Place, indices: Val) -> Val:
        """Most vectors of a rolled or padded row are, and a gather takes many times as long as to ask."""
        b, element, lanes = self.b, place.element, place.lanes
        expected = b.binary("add", b.lane(indices, 0), integers(range(lanes), indices.element))
        is_consecutive = b.binary("icmp eq", indices, expected)
        # The first lane's index means nothing unless that lane is on.
        breaks = b.any(b.binary("xor", b.binary("and", is_consecutive, place.mask or 1), 1))
        result = b.allocate(type_of(element, lanes), alignment=8)
        with b.when(breaks):
            b.store(self.gather(place), result)
        with b.when(b.binary("xor", breaks, 1)):
            b.store(self.load(Place(b.lane(place.pointer, 0), element, lanes, 1, place.condition)), result)
        return b.load(result, element, lanes)

    def gather(self, place: Place) -> Val:
        b, element, lanes = self.b, place.element, place.lanes
        pointers, passed = self.each_lane(place, is_load=True), Val("zeroinitializer", element, lanes)
        arguments = [pointers, constant(1, "i32"), constant(1, "i1", lanes), passed]
        return b.call(f"llvm.masked.gather.{suffix(passed)}.{suffix(pointers)}", arguments, element, lanes)

    def store(self, value: Val, place: Place) -> None:
        b, value = self.b, self.b.splat(value, place.lanes)
        if not place.lanes or (place.stride == 1 and not place.mask):
            b.store(value, self.or_else(place, place.pointer, is_load=False))
        elif place.stride == 1:
            self.store_some(value, self.or_else(place, place.pointer, is_load=False), place)
        else:  # in the order of the lanes
            pointers = self.each_lane(place, is_load=False)
            arguments = [value, pointers, constant(1, "i32"), constant(1, "i1", place.lanes)]
            b.call(f"llvm.masked.scatter.{suffix(value)}.{suffix(pointers)}", arguments)

    def store_woven(self, values: Sequence[Val], place: Place) -> None:
        """The first lane of each value, then the second of each, and on. `place` is the first value's."""
        b, lanes, ways = self.b, place.lanes, len(values)
        joined = b.join([b.splat(value, lanes) for value in values])
        for start in range(0, (place.count or lanes) * ways, lanes):
            elements = range(start, start + lanes)
            piece = b.shuffle(joined, joined, (n % ways * lanes + n // ways for n in elements))
            count = place.count and min(place.count * ways - start, lanes)
            mask = place.mask and b.shuffle(place.mask, place.mask, (n // ways for n in elements))
            pointer = b.offset(place.pointer, place.element, start)
            self.store(piece, replace(place, pointer=pointer, stride=1, mask=mask, count=count))

    def harmless(self, is_load: bool) -> Val:
        if is_load:
            self.b.declarations[GLOBAL_ZEROS] = None
            return ZEROS
        self._dump = self._dump or self.b.allocate(f"[{LONGEST_ACCESS} x i8]")
        return self._dump

    def or_else(self, place: Place, pointer: Val, is_load: bool) -> Val:
        return self.b.select(place.condition, pointer, self.harmless(is_load)) if place.condition else pointer

    def each_lane(self, place: Place, is_load: bool) -> Val:
        pointers = place.pointer
        if place.stride is not None:
            steps = integers((lane * place.stride for lane in range(place.lanes)), "i64")
            pointers = self.b.offset(pointers, place.element, steps)
        if place.mask:
            pointers = self.b.select(place.mask, pointers, self.harmless(is_load))
        return self.or_else(place, pointers, is_load)

    def load_and_thin(self, place: Place, stride: int) -> Val:
        """Load all that lies between the first lane and the last. The final piece overlaps the one before."""
        b, element, lanes = self.b, place.element, place.lanes
        span = (lanes - 1) * abs(stride) + 1
        lowest = self.or_else(
            place, b.offset(place.pointer, element, 1 - span if stride < 0 else 0), is_load=True
        )
        starts = [min(start, span - lanes) for start in range(0, span, lanes)]
        whole = b.join([b.load(b.offset(lowest, element, start), element, lanes) for start in starts])
        overlap = whole.lanes - span
        wanted = [at + overlap * (at >= whole.lanes - lanes) for at in range(0, span, abs(stride))]
        return b.shuffle(whole, whole, wanted if stride > 0 else wanted[::-1])

    def load_and_repeat(self, place: Place, stretch: Stretch) -> Val:
        """`place` has the first lane's pointer. An element is loaded if any of its lanes takes part."""
        b, lanes = self.b, place.lanes
        sources = [(stretch.phase + lane) // stretch.factor for lane in range(lanes)]
        count = sources[-1] + 1
        width, mask = power_of_two_above(count), place.mask
        if mask is None:
            loaded = b.take(
                self.load(Place(place.pointer, place.element, count, 1, place.condition)), 0, width
            )
            return b.shuffle(loaded, loaded, sources)
        off = wanted = constant(0, "i1", lanes)
        for repeat in range(stretch.factor):
            users = (element * stretch.factor + repeat - stretch.phase for element in range(lanes))
            wanted = b.binary(
                "or", wanted, b.shuffle(mask, off, (n if 0 <= n < lanes else lanes for n in users))
            )
        loaded = self.load(
            Place(place.pointer, place.element, width, 1, place.condition, b.take(wanted, 0, width))
        )
        return b.select(mask, b.shuffle(loaded, loaded, sources), 0)

    def load_some(self, pointer: Val, place: Place) -> Val:
        b, element, lanes = self.b, place.element, place.lanes
        assert place.mask
        if place.count:
            return b.take(b.load(pointer, element, place.count), 0, lanes)
        zeros = Val("zeroinitializer", element, lanes)
        if self.can_mask(element):
            arguments = [pointer, constant(1, "i32"), place.mask, zeros]
            return b.call(f"llvm.masked.load.{suffix(zeros)}.p0", arguments, element, lanes)
        copy, is_partial = b.allocate(zeros.type), b.binary("icmp ne", b.bits(place.mask), -1)
        with b.when(is_partial):
            b.store(zeros, copy)
            self.copy_lanes(copy, pointer, place)
        return b.load(b.select(is_partial, copy, pointer), element, lanes)

    def store_some(self, value: Val, pointer: Val, place: Place) -> None:
        b = self.b
        assert place.mask
        if place.count:  # a later load near a masked store would have to wait for it
            b.store(b.take(value, 0, place.count), pointer)
        elif self.can_mask(place.element):
            b.call(f"llvm.masked.store.{suffix(value)}.p0", [value, pointer, constant(1, "i32"), place.mask])
        else:
            copy, is_partial = b.allocate(value.type), b.binary("icmp ne", b.bits(place.mask), -1)
            b.store(value, b.select(is_partial, copy, pointer))
            with b.when(is_partial):
                self.copy_lanes(pointer, copy, place)

    def copy_lanes(self, target: Val, source: Val, place: Place) -> None:
        assert place.mask
        self.b.declarations[_COPY_LANES] = None
        mask = self.b.resize(self.b.bits(place.mask), "i64", signed=False)
        self.b.lines.append(f"call void @copy_lanes({target}, {source}, {mask}, i64 {_BYTES[place.element]})")
