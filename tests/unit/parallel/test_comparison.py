import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fp8comm
from fp8comm.formats import FORMAT_NAMES, get_format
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


def test_the_update_is_adams_after_five_batches_of_the_usual_size(device):
    # All of a column's elements are equally large, so every batch has the same squares.
    gradient = oracle.values(0, (16, 64), torch.float32).sign() * torch.logspace(-3, 0, 64)
    gradient[:, 5] = 0
    model = nn.Linear(64, 16, bias=False).to(device)
    model.weight.data[:, :3] = 0

    def sixth_update(last):
        weight = nn.Parameter(torch.zeros(16, 64))
        adam = torch.optim.Adam([weight], lr=1, betas=(0.0, 1 - 1e-7))
        for weight.grad in (*[gradient] * 5, last):
            weight.data.zero_()
            adam.step()
        return weight.detach()

    formats = ["int8_block", "int8_hadamard", "int8_cubic"]
    for row in compare(model, lambda m: (m.weight * gradient.to(device)).sum(), formats).rows:
        arrived = oracle.decoded(gradient, row.format)
        true, found = sixth_update(gradient), sixth_update(arrived)
        assert row.update_error == pytest.approx(oracle.relative_error(found, true), rel=1e-3)
        assert row.worst_update_error == pytest.approx((found - true).abs().max().item(), rel=1e-3)
        weights = oracle.decoded(model.weight.detach().cpu(), row.format)
        assert row.zeros_moved == arrived[:, 5].count_nonzero() + weights[:, :3].count_nonzero()
        assert (row.zeros_moved > 50) == row.format.is_rotated


def scaled_inputs(largest):
    def loss_fn(model):
        x = torch.randn(64, 64, generator=torch.Generator().manual_seed(0))
        x[:, 0] *= largest
        return (model(x.to(model.weight)).mean(0) * torch.arange(1.0, 17).to(model.weight)).sum()

    return loss_fn


@pytest.mark.parametrize(
    ("largest", "formats", "expected"),
    [
        (1, None, "int8_cubic"),
        (1, ["int8_hadamard", "mxfp8", "nvfp4"], "mxfp8"),
        (
            1e5,
            ["int8_cubic", "int8_block", "fp8_tile", get_format("mxfp8", element="e5m2")],
            "mxfp8(element=e5m2)",
        ),
        (1e3, ["int8_block", "int8_hadamard"], "None"),
    ],
)
def test_the_gradients_format_is_one_that_harms_no_element(largest, formats, expected, device):
    comparison = compare(nn.Linear(64, 16, bias=False).to(device), scaled_inputs(largest), formats)
    assert str(comparison.recommended["grads"]) == expected


@pytest.mark.parametrize(
    "formats",
    [None, [get_format("fp8_block", element="e5m2", pow2=False, nonfinite="zero"), "mxfp8"]],
    ids=["all", "long"],
)
def test_the_text_fits_100_columns_and_ends_with_the_recommended_call(formats, model, monkeypatch):
    named = nn.ModuleDict({"a_long_name_" * 12: model})
    overrides = {"*.3.weight": "exact"}
    comparison = compare(named, lambda m: loss_fn(*m.values()), formats, grad_overrides=overrides)
    assert max(map(len, str(comparison).splitlines())) <= 100

    monkeypatch.setattr(fp8comm, "register", lambda _, **options: options)
    scope = {"fp8comm": fp8comm, "model": named, "grad_overrides": overrides}
    exec(str(comparison)[str(comparison).index("hooks = ") :], scope)
    assert scope["hooks"].pop("grad_overrides") is overrides
    assert {side: get_format(fmt) for side, fmt in scope["hooks"].items()} == comparison.recommended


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
    table, _ = str(comparison).split("\n\n")
    lines = {line.split()[0]: line for line in table.splitlines()[2:]}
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
