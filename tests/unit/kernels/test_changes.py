"""The kernels that find and apply changed words: against the reference, and by their results."""

import random

import numpy as np
import pytest
import torch

from fp8comm.kernels import changes
from fp8comm.kernels.changes import SPAN_WORDS, WHOLE_SPAN, Deliveries, Source, Spans, Target
from tests.unit.kernels.backends import on_every_backend
from tests.unit.weight_sync.helpers import normal, nudge, raw

WIDTHS = [torch.int8, torch.int16, torch.int32]


def integers(shape, dtype, seed=0):
    bounds, generator = torch.iinfo(dtype), torch.Generator().manual_seed(seed)
    return torch.randint(bounds.min, bounds.max, shape, generator=generator, dtype=dtype)


def encode(before, after, dtype=None, start=0):
    """The spans of `after` from `start` on, what `find` says of them, and their records."""
    dtype = dtype or after.dtype
    width = changes.word_bytes(dtype)
    spans = Spans([after.numel() * dtype.itemsize // width - start], [width])
    known = after.new_zeros(spans.reference_bytes, dtype=torch.uint8)
    scratch = after.new_full((spans.scratch_bytes,), 0xAA, dtype=torch.uint8)
    for x, is_full in ((before, True), (after, False)):
        findings = changes.find(spans, [Source(x, dtype, start)], known, scratch, is_full)
    body = known.new_empty(spans.record_bytes(findings[:, :2]).sum())
    changes.join(spans, findings[:, :2], known, scratch, body)
    return spans, findings, body


def round_trip(before, after, device, dtype=None):
    def compute():
        spans, findings, body = encode(before.to(device), after.to(device), dtype)
        held = before.to(device, dtype or before.dtype, copy=True)
        target = Target(0, held, tuple(held.shape), (0,) * held.dim())
        deliveries = Deliveries(spans, findings[:, :2], body, [target], audited=True)
        outcomes, (old_checksums,) = changes.check(deliveries), changes.checksums([held])
        assert np.stack(outcomes[:3], 1).tolist() == [[*row[2:], 0] for row in findings.tolist()]
        changes.write(deliveries)
        kept = outcomes.held * (findings[:, 0] != WHOLE_SPAN)
        assert outcomes.held.tolist() == old_checksums.tolist()
        assert ((kept + outcomes.added) % 2**32).tolist() == changes.checksums([held])[0].tolist()
        assert torch.equal(raw(held), raw(after.to(held.dtype)))
        return torch.tensor(findings).int(), body

    return on_every_backend(device, compute)


def test_a_record_has_the_documented_bytes(device):
    before = torch.zeros(600, dtype=torch.int16)
    after = before.index_put((torch.tensor([3, 4, 520]),), torch.tensor([1, -2, 0x1234]).short())
    findings, body = round_trip(before, after, device)
    assert findings[0, :2].tolist() == [3, 1]
    assert body.numpy().tobytes() == bytes.fromhex("0301 04fe 0800  3412  13 000000")


@pytest.mark.parametrize("dtype", [*WIDTHS, torch.int64])
@pytest.mark.parametrize("share", [0, 0.003, 0.2, 0.5, 1])
def test_changes_arrive_at_any_length(dtype, share, device):
    for length in (1, 7, 257, 2049, SPAN_WORDS + 65):
        before = integers((length,), dtype)
        nudge(after := before.clone(), share, most=100 if dtype == torch.int8 else 200)
        round_trip(before, after, device)


@pytest.mark.parametrize("dtype", WIDTHS)
def test_a_span_goes_whole_past_half_or_when_that_is_shorter(dtype, device):
    before = torch.zeros(4096, dtype=dtype)
    for changed, value, is_whole in (
        (1024, 1, False),
        (2049, 1, True),
        (2048, 1, dtype.itemsize == 1),
    ):
        after = before.clone()
        after[-changed:] = value
        findings, body = round_trip(before, after, device)
        assert (findings[0, 0] == WHOLE_SPAN) == is_whole and len(body) <= before.nbytes
    after = before.clone()
    after[::2] = torch.iinfo(dtype).max
    assert len(round_trip(before, after, device)[1]) <= before.nbytes


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_float32_is_cast_as_torch_does(dtype, device):
    before = normal(5003, dtype=torch.float32)
    after = before + 2e-5 * normal(5003, seed=1, dtype=torch.float32)
    after[:7] = torch.tensor([-0.0, torch.inf, -torch.inf, 1e-40, 65520, 1 + 2**-8, 1 + 2**-11])
    assert 7 < round_trip(before, after, device, dtype)[0][0, 0] < 2500


@pytest.mark.parametrize("dtype", [*WIDTHS, torch.int64])
def test_a_target_takes_only_what_it_holds_in_any_strides(dtype, device):
    chance = random.Random(0)
    for seed in range(12):
        box = tuple(chance.randint(1, 12) for _ in range(chance.randint(1, 4)))
        origin = tuple(chance.randint(-2, size - 1) * (chance.random() < 0.6) for size in box)
        shape = tuple(chance.choice([size, chance.randint(1, 9)]) for size in box)
        order, before = chance.sample(range(len(box)), len(box)), integers(box, dtype, seed)
        nudge(after := before.clone(), chance.choice([0.1, 1]), seed, most=100)
        skipped = chance.randrange(before.numel())
        after.view(-1)[:skipped] = before.view(-1)[:skipped]
        start = skipped * dtype.itemsize // changes.word_bytes(dtype)

        def around(x, origin=origin, shape=shape):
            padded = torch.nn.functional.pad(x, (16, 16) * x.dim(), value=5)
            return padded[
                tuple(slice(16 + at, 16 + at + n) for at, n in zip(origin, shape, strict=True))
            ]

        def compute(case=(box, origin, shape, order, start, before, after, around)):
            box, origin, shape, order, start, before, after, around = case
            spans, findings, body = encode(before.to(device), after.to(device), start=start)
            held = torch.empty_permuted(shape, order, dtype=dtype, device=device)
            target = Target(0, held.copy_(around(before)), box, origin, start)
            outcomes = changes.check(
                deliveries := Deliveries(spans, findings[:, :2], body, [target], audited=True)
            )
            changes.write(deliveries)
            assert torch.equal(held.cpu(), around(after))
            return [torch.tensor(np.stack(outcomes)).int()]

        on_every_backend(device, compute)


@pytest.mark.parametrize("dtype", WIDTHS)
def test_any_bytes_are_malformed_on_every_backend_or_applied_alike(dtype, device):
    chance, before, verdicts = random.Random(1), integers((1500,), dtype), set()
    nudge(after := before.clone(), 0.03, most=100 if dtype == torch.int8 else 200)
    spans, findings, body = encode(before, after)
    for _ in range(60):
        counts = findings[:, :2].copy()
        if chance.random() < 0.3:
            counts[0] = (changed := chance.randint(0, 750)), chance.randint(0, changed)
        size = int(spans.record_bytes(counts).sum())
        damaged = torch.tensor(np.resize(body.numpy(), size))
        for _ in range(chance.randint(1, 3) * bool(size)):
            damaged[chance.randrange(size)] = chance.choice([0, 255, chance.randrange(256)])

        def compute(counts=counts, damaged=damaged):
            held = before.to(device, copy=True)
            deliveries = Deliveries(
                spans, counts, damaged.to(device), [Target(0, held, (1500,), (0,))]
            )
            replaced, checksum, is_malformed, _, _ = np.concatenate(changes.check(deliveries))
            if not is_malformed:
                changes.write(deliveries)
            return torch.tensor([is_malformed, checksum, replaced * (not is_malformed)]).int(), held

        verdicts.add(int(on_every_backend(device, compute)[0][0]))
    assert verdicts == {0, 1}


@pytest.mark.parametrize("dtype", WIDTHS)
def test_the_checksum_of_a_tensor_sums_the_terms_of_its_words_but_for_zeros(dtype, device):
    def term(index, word):
        bits = (word + (index + 1) * 0x9E3779B9) % 2**32
        bits = (bits ^ bits >> 16) * 0x85EBCA6B % 2**32
        bits = (bits ^ bits >> 13) * 0xC2B2AE35 % 2**32
        return bits ^ bits >> 16

    x = torch.zeros(2 * SPAN_WORDS + 9, dtype=dtype, device=device)
    x[3], x[70], x[-1] = 5, -1, 7
    first, last = (term(3, 5) + term(70, 256**dtype.itemsize - 1)) % 2**32, term(8, 7)

    def compute():
        every, strided = changes.checksums([x, x.repeat_interleave(2)[::2]])
        (some,) = changes.checksums([x], [np.array([False, True, True])])
        assert every.tolist() == strided.tolist() == [first, 0, last]
        assert some.tolist() == [0, 0, last]
        return []

    on_every_backend(device, compute)


def test_threads_change_nothing():
    before, threads, results = (
        integers((20 * SPAN_WORDS,), torch.int16),
        torch.get_num_threads(),
        [],
    )
    nudge(after := before.clone(), 0.01)
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(encode(before, after)[2])
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(*results)


def test_buffers_that_are_too_small_are_refused():
    x, spans = torch.zeros(100, dtype=torch.int16), Spans([100], [2])
    known, scratch = (torch.zeros(n, dtype=torch.uint8) for n in (208, spans.scratch_bytes))
    for arguments in ((x[:99], known, scratch), (x, known[:200], scratch), (x, known, scratch[1:])):
        with pytest.raises(ValueError, match="buffer needs"):
            changes.find(spans, [Source(arguments[0], x.dtype, 0)], *arguments[1:], False)
    with pytest.raises(ValueError, match="records buffer needs 200 bytes"):
        changes.check(Deliveries(spans, np.array([[WHOLE_SPAN, 0]]), known[:196], [Target(0)]))
