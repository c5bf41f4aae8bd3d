"""What the emulated Hopper computes where no kernel that has run on hardware would show a fault."""

import math
from fractions import Fraction

import emulation
import pytest
import toolchain
import torch
from probes import encode_map, expect, load, probe, wait

pytestmark = pytest.mark.emulated_hopper

FORMATS = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2, "bf16": torch.bfloat16}


def test_it_has_every_instruction_of_the_built_images():
    images = list(toolchain.HERE.parents[1].glob("build/cmake-*/ck_backend/hopper/*.cubin.ptx"))
    # Those are clusters, which the emulated device's odd size keeps the selector from.
    images = [image for image in images if "_pair_" not in image.name]
    assert images
    assert not {emulation.complaints(image.read_bytes()) for image in images} - {""}


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("shfl.sync.up.b32 word, word, 3, 0, -1", lambda n: n - 3 if n >= 3 else n),
        ("shfl.sync.down.b32 word, word, 3, 0x181f, -1", lambda n: n + 3 if n % 8 < 5 else n),
        ("redux.sync.add.u32 word, word, -1", lambda n: 496),
        ("setp.lt.u32 %p1, word, 5; vote.sync.ballot.b32 word, !%p1, -1", lambda n: 0xFFFFFFE0),
        ("prmt.b32 word, word, 0x80112233, 0xf740", lambda n: 0xFF803300 + n),
        ("bfe.s32 word, word, 3, 2", lambda n: (0, 1, -2, -1)[n // 8] % 2**32),
        ("mov.b32 %r0, 0xffff0010; max.s16x2 word, word, %r0", lambda n: max(n, 16)),
        ("mov.b32 %r0, 0xffff0010; min.u16x2 word, word, %r0", lambda n: min(n, 16)),
        ("mov.b32 %r0, 0x7fff0010; max.bf16x2 word, word, %r0", lambda n: max(n, 16)),
        ("add.rp.f32 word, word, 0f3f800000", lambda n: 0x3F800000 + (n > 0)),
        ("add.rp.ftz.f32 word, word, 0f3f800000", lambda n: 0x3F800000),
        ("atom.global.add.u32 word, [buffer], 2", lambda n: 2 * n),
    ],
)
def test_one_instruction(statement, expected):
    assert probe(statement) == [expected(lane) for lane in range(32)]


def test_lanes_that_part_wait_for_each_other():
    """Each lane loops as often as its number, and all but the last first wait for the last."""
    words = probe(
        "setp.eq.u32 %p1, thread, 31; @%p1 bra last",
        "again: mbarrier.try_wait.parity.shared.b64 %p2, [mbarrier], 0; @!%p2 bra again",
        "count: mov.u32 %r0, 0; mov.u32 word, 0",
        "loop: add.u32 word, word, %r0; add.u32 %r0, %r0, 1; setp.le.u32 %p2, %r0, thread",
        "@%p2 bra loop; shfl.sync.bfly.b32 word, word, 31, 31, -1; bra end",
        "last: mbarrier.arrive.shared.b64 _, [mbarrier]; bra count",
        "end: bar.sync 0",
    )
    assert words == [sum(range(32 - lane)) for lane in range(32)]


def test_a_transposing_store_and_a_plain_load_transpose():
    matrix = torch.arange(64, dtype=torch.int16).view(8, 8)
    words = probe(
        "mad.lo.u32 %r0, thread, 16, shared",
        "stmatrix.sync.aligned.m8n8.x1.trans.shared.b16 [%r0], {word}",
        "ldmatrix.sync.aligned.m8n8.x1.shared.b16 {word}, [%r0]",
        words=matrix.view(torch.int32).flatten().tolist(),
    )
    assert words == matrix.T.contiguous().view(torch.int32).flatten().tolist()


@pytest.mark.parametrize("name", ["e4m3", "e5m2"])
def test_fp8_conversions_round_to_even_and_saturate(name):
    dtype = FORMATS[name]
    exact = torch.arange(256, dtype=torch.uint8).view(dtype).float()
    ties = (exact + exact.roll(1)) / 2
    values = torch.cat([exact, ties, ties * 1.001, torch.tensor([1e9, -math.inf, 1e-30, math.nan])])
    pairs = probe(
        f"cvt.rn.satfinite.{name}x2.f32 %h0, 0f3f800000, word",
        f"cvt.rn.f16x2.{name}x2 word, %h0",
        words=values.view(torch.int32).tolist(),
    )
    low, high = torch.tensor(pairs).to(torch.int32).view(torch.float16).view(-1, 2).T
    largest = torch.finfo(dtype).max
    expected = values.clamp(-largest, largest).to(dtype).half()
    torch.testing.assert_close(low, expected, rtol=0, atol=0, equal_nan=True)
    assert (high == 1).all()


def swizzle(matrix, span):
    """Exchanges the 16-byte chunks within each span, by the number of their 128-byte line."""
    chunks = matrix.contiguous().view(torch.uint8).view(-1, 16)
    numbers = torch.arange(len(chunks))
    return chunks[numbers ^ (numbers // 8 % max(span // 16, 1))].flatten()


@pytest.mark.parametrize(
    ("rank", "dtype", "span"),
    [
        (1, torch.int32, 0),
        (2, torch.uint8, 32),
        (3, torch.int16, 64),
        (4, torch.int32, 128),
        (5, torch.uint8, 128),
    ],
)
def test_a_box_is_swizzled_and_filled_with_zeros(rank, dtype, span):
    width = (span or 64) // dtype.itemsize
    box, corner = [width, 8, 2, 2, 2][:rank], [width, -1, 1, 2, 0][:rank]
    size = math.prod(box) * dtype.itemsize
    storage = torch.randint(1, 100, (2, 3, 3, 6, 4 * width)[-rank:], dtype=dtype)
    tensor = storage[..., : 2 * width - 3]
    padded = torch.nn.functional.pad(tensor, [1, 2 * width] + [1, 2] * (rank - 1))
    part = [slice(start + 1, start + 1 + length) for start, length in zip(corner, box, strict=True)]
    expected = swizzle(padded[tuple(reversed(part))], span).view(torch.int32).tolist()

    copy = f"cp.async.bulk.tensor.{rank}d.shared::cluster.global.mbarrier::complete_tx::bytes"
    words = probe(
        expect(size),
        f"@%p0 {copy} [shared], [map, {{{', '.join(map(str, corner))}}}], [mbarrier]",
        wait(),
        "mad.lo.u32 %r0, thread, 12, own_shared; ld.shared.b32 word, [%r0 + 12]",
        words=[0] * (size // 16),
        data=tensor,
        tensor_map=encode_map(tensor, box, span),
    )
    assert words == expected[3::4]


def test_a_stored_box_is_cut_at_the_tensors_edges():
    storage = torch.full((4, 12), -1, dtype=torch.int32)
    expected = storage.clone()
    expected[1:3, 4:10] = torch.arange(32).view(4, 8)[:2, :6]
    probe(
        "st.shared.b32 [own_shared], word; fence.proxy.async; bar.sync 0",
        "@%p0 cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [map, {4, 1}], [shared]",
        "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0",
        data=storage,
        tensor_map=encode_map(storage[:3, :10], [8, 4]),
    )
    assert torch.equal(storage, expected)


def lay_out(rows, span):
    """A K-major operand in shared memory, and its descriptor's bits but for the address."""
    rows = rows.view(torch.uint8)
    if span == 0:
        return rows.view(-1, 8, 2, 16).transpose(1, 2).flatten(), 8 << 16 | 16 << 32
    wide = torch.nn.functional.pad(rows, [0, span - 32])
    return swizzle(wide, span), span // 2 << 32 | {128: 1, 64: 2, 32: 3}[span] << 62


def multiply(left, right, sums, span):
    """sums + left right^T from one wgmma on shared memory."""
    names = [next(n for n in FORMATS if FORMATS[n] == each.dtype) for each in (left, right)]
    columns, depth = right.shape
    (left_bytes, bits), (right_bytes, _) = lay_out(left, span), lay_out(right, span)
    # Warp, row half, row, eighth of the columns, lane, column: into the order of the registers.
    fragments = sums.view(4, 2, 8, -1, 4, 2).permute(0, 2, 4, 3, 1, 5)
    data = torch.cat([left_bytes, right_bytes, fragments.flatten().view(torch.uint8)])
    size, count = len(left_bytes) + len(right_bytes), columns // 2
    registers = ", ".join(f"%r{n}" for n in range(count))
    probe(
        expect(size),
        load(size),
        wait(),
        f"mad.wide.u32 %rd2, thread, {4 * count}, buffer",
        *(f"ld.global.b32 %r{n}, [%rd2 + {size + 4 * n}]" for n in range(count)),
        f"cvt.u64.u32 %rd0, shared; shr.u64 %rd0, %rd0, 4; or.b64 %rd0, %rd0, {bits:#x}",
        f"add.u64 %rd1, %rd0, {len(left_bytes) // 16}; wgmma.fence.sync.aligned",
        f"wgmma.mma_async.sync.aligned.m64n{columns}k{depth}.f32.{'.'.join(names)}"
        f" {{{registers}}}, %rd0, %rd1, 1, 1, 1{', 0, 0' * (depth == 16)}",
        "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0",
        *(f"st.global.b32 [%rd2 + {size + 4 * n}], %r{n}" for n in range(count)),
        words=range(128),
        data=data,
    )
    results = data[size:].view(torch.float32).view(fragments.shape)
    return results.permute(0, 4, 1, 3, 2, 5).reshape(64, columns)


@pytest.mark.parametrize(
    ("left", "right", "columns", "span"),
    [
        ("bf16", "bf16", 24, 0),
        ("e4m3", "e5m2", 256, 32),
        ("e5m2", "e5m2", 40, 64),
        ("e5m2", "e4m3", 8, 128),
    ],
)
def test_products_of_small_integers_are_exact(left, right, columns, span):
    depth = 32 // FORMATS[left].itemsize
    a, b, sums = (
        torch.randint(-4, 5, shape).float()
        for shape in ((64, depth), (columns, depth), (64, columns))
    )
    product = multiply(a.to(FORMATS[left]), b.to(FORMATS[right]), sums, span)
    assert torch.equal(product, sums + a @ b.T)


def fp8_sum(pairs, start):
    """The model of docs/contributing.md in exact arithmetic, for e4m3 times e5m2."""

    def exponent(value, least=-126):
        return max(math.frexp(value)[1] - 1, least) if value else -1000

    def cut(value, top):
        step = Fraction(2) ** (top - 13)
        return math.trunc(Fraction(value) / step) * step

    top = max(exponent(start), *(exponent(a, -6) + exponent(b, -14) for a, b in pairs))
    total = cut(start, top) + sum(cut(a * b, top) for a, b in pairs)
    return float(cut(total, exponent(total)))


def test_fp8_sums_keep_13_fraction_bits():
    a = (torch.randn(64, 32) * torch.logspace(-3, 1, 64)[:, None]).to(FORMATS["e4m3"])
    b = (torch.randn(8, 32) * torch.logspace(-5, 3, 8)[:, None]).to(FORMATS["e5m2"])
    sums = torch.randn(64, 8) * 10.0 ** torch.randint(-8, 4, (64, 8))
    rows, columns = a.float().tolist(), b.float().tolist()
    expected = [
        [
            fp8_sum(list(zip(row, column, strict=True)), start)
            for column, start in zip(columns, starts, strict=True)
        ]
        for row, starts in zip(rows, sums.tolist(), strict=True)
    ]
    assert multiply(a, b, sums, 32).tolist() == expected
