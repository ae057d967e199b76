import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fp8comm
from fp8comm.formats import FORMAT_NAMES
from tests.distributed import oracle


@pytest.fixture
def model(device):
    torch.manual_seed(0)
    layers = nn.Linear(128, 256), nn.BatchNorm1d(256), nn.Dropout(), nn.Linear(256, 64)
    return nn.Sequential(*layers).to(device)


def loss_fn(model):
    return model(oracle.values(0, (16, 128), torch.float32).to(model[0].bias)).square().mean()


def compare(model, loss_fn=loss_fn, formats=("mxfp8", "int4_hadamard"), **options):
    torch.manual_seed(1)
    return fp8comm.compare_formats(model, loss_fn, formats, progress=False, **options)


def by_hand(model, fmt):
    model = copy.deepcopy(model)
    for layer in (model[0], model[3]):
        layer.weight.data = oracle.decoded(layer.weight.data, fmt)
    torch.manual_seed(1)
    (loss := loss_fn(model)).backward()
    return loss.item(), {name: each.grad.cpu() for name, each in model.named_parameters()}


def test_each_row_equals_quantizing_by_hand(model):
    comparison, (true_loss, true) = compare(model), by_hand(model, "exact")
    assert comparison.loss == true_loss

    def sent(gradients, fmt):
        return {n: oracle.decoded(g, fmt) if g.ndim > 1 else g for n, g in gradients.items()}

    def error(gradients):
        both = (torch.cat([g.flatten() for g in each.values()]) for each in (gradients, true))
        return pytest.approx(oracle.relative_error(*both), rel=1e-5)

    for row, bits in zip(comparison.rows, (8.25, 4.25), strict=True):
        loss, found = by_hand(model, row.format)
        found = sent(found, row.format)
        errors = {n: oracle.relative_error(found[n], true[n]) for n in ("0.weight", "3.weight")}
        assert row.loss_change == loss - true_loss != 0
        assert row.grad_error == error(found)
        assert row.grad_error_alone == error(sent(true, row.format))
        assert row.grad_errors == pytest.approx(errors, rel=1e-5)
        assert [*row.grad_errors] == sorted(errors, key=errors.get, reverse=True)
        assert row.bytes_sent == 2 * (256 * 192 * bits / 8 + 4 * (3 * 256 + 64))
        assert row.plain_bytes == 2 * sum(each.nbytes for each in model.parameters())


@pytest.mark.parametrize("fails", [False, True])
def test_the_model_is_unchanged_afterwards(fails, model):
    def failing(model):
        losses.append(loss_fn(model))
        if fails and len(losses) == 2:
            raise KeyboardInterrupt
        return losses[-1]

    loss_fn(model).backward()
    parameters, losses = [*model.parameters()], []
    before = copy.deepcopy((model.state_dict(), [each.grad for each in parameters]))
    try:
        compare(model, failing)
    except KeyboardInterrupt:
        assert fails
    assert len(losses) == 3 - fails
    assert all(now is then for now, then in zip(model.parameters(), parameters, strict=True))
    after = model.state_dict(), [each.grad for each in parameters]
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), torch.manual_seed(1).get_state())


def test_checkpointing_recomputes_with_the_quantized_weights(model):
    assert compare(model, lambda m: checkpoint(loss_fn, m, use_reentrant=False)) == compare(model)


def test_tied_and_frozen_weights_and_overrides(device):
    model = nn.Sequential(nn.Embedding(64, 128), nn.Linear(128, 128), nn.Linear(128, 64)).to(device)
    model[2].weight = model[0].weight
    model[1].requires_grad_(False)

    def loss_fn(model):
        return model(torch.arange(64, device=device)).square().mean()

    (row,) = compare(model, loss_fn, ["mxfp4"], weight_overrides={"1.weight": "exact"}).rows
    assert (row.loss_change, [*row.grad_errors]) == (0, ["0.weight"])
    assert row.grad_error == row.grad_error_alone > 0.05


def test_it_shows_progress_a_table_and_a_plot(model, capsys, tmp_path):
    comparison = fp8comm.compare_formats(model, loss_fn)
    assert f"0/{len(FORMAT_NAMES)}" in capsys.readouterr().err
    lines = {line.split()[0]: line for line in str(comparison).splitlines()[2:]}
    assert [*lines] == [name for name in FORMAT_NAMES if name != "exact"]
    for row in comparison.rows:
        assert f" {row.grad_error:.2%} " in lines[str(row.format)]
    pytest.importorskip("matplotlib")
    comparison.plot(tmp_path / "formats.svg")
    assert "int4_hadamard, 0.15× the bytes" in (tmp_path / "formats.svg").read_text()


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda m: compare(m, formats="mxfp8"), "a list of at least one format"),
        (lambda m: compare(m, formats=["mxfp9"]), "unknown format 'mxfp9'"),
        (lambda m: compare(m, lambda m: loss_fn(m).item()), "loss_fn must return one number"),
        (lambda m: compare(m.requires_grad_(False)), "no parameter that requires grad"),
        (lambda m: compare(m.state_dict()), "takes a module"),
    ],
    ids=range(5),
)
def test_bad_input_is_refused(call, cause, model):
    with pytest.raises((TypeError, ValueError), match=cause):
        call(model)
