import re
import warnings

import pytest
import yaml

from fp8comm import OverlapConfig, get_format
from fp8comm.overlap import loading
from fp8comm.overlap.tuning import Tuning
from fp8comm.transport import Copying

CLEAN = """\
qkv_dgrad:
  method: bulk
  num_sm: 6
  set_sm_margin: 0
fc1_dgrad:
  method: pipeline
  num_splits: 2
proj_fprop:
  method: pipeline
  num_splits: 12
  fp8_buf: 1
fc2_fprop:
  method: ring_exchange
  fp8_buf: 0
"""
pytestmark = pytest.mark.filterwarnings("ignore:.*no effect here")


@pytest.fixture
def read(tmp_path):
    def read(text):
        path = tmp_path / "ub.yaml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return OverlapConfig.from_yaml(path)

    return read


def indented(text, levels=1):
    return re.sub(r"(?m)^(?=.)", "  " * levels, text)


def cells(table):
    return {row[0]: row[1:] for row in (re.split(r" {2,}", line) for line in table.splitlines())}


def test_a_file_gives_its_entries_and_defaults_for_the_rest(read):
    config = read(CLEAN)
    found = {name: (e.method, e.collective, e.num_splits, e.fp8_buf) for name, e in config.items()}
    ring = ("ring_exchange", "all-gather", None, None)
    assert found == {
        "qkv_fprop": ring,
        "qkv_dgrad": ("bulk", "all-gather", None, None),
        "qkv_wgrad": ("bulk", "reduce-scatter", None, None),
        "proj_fprop": ("pipeline", "reduce-scatter", 12, True),
        "proj_dgrad": ring,
        "proj_wgrad": ("external", "all-gather", None, None),
        "fc1_fprop": ring,
        "fc1_dgrad": ("pipeline", "reduce-scatter", 2, None),
        "fc1_wgrad": ("bulk", "reduce-scatter", None, None),
        "fc2_fprop": ("ring_exchange", "reduce-scatter", None, False),
        "fc2_dgrad": ring,
        "fc2_wgrad": ("external", "all-gather", None, None),
    }
    assert OverlapConfig()["fc2_fprop"].num_splits == 4
    assert OverlapConfig(yaml.safe_load(CLEAN)) == config != OverlapConfig()


SPELLINGS = {
    "byte-order mark": b"\xef\xbb\xbf" + CLEAN.encode(),
    "utf-16": CLEAN.encode("utf-16"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "comments": "# Für H100\n---\n" + CLEAN.replace("\n", "  # why\n\n"),
    "true and false": CLEAN.replace(": 0\n", ": false\n").replace(": 1\n", ": True\n"),
    "quoted flags": CLEAN.replace(": 0\n", ': "False"\n').replace(": 1\n", ": 'yes'\n"),
    "quoted numbers": re.sub(r": (\d+)", r': "\1"', CLEAN),
    "decimal points": re.sub(r": (\d+)", r": \1.0", CLEAN),
    "flow style": yaml.safe_dump(yaml.safe_load(CLEAN), default_flow_style=True),
    "empty entries": CLEAN + "fc1_wgrad:\nqkv_fprop: {method: null}\n",
    "section": "ub_tp_comm_overlap_cfg:\n" + indented(CLEAN),
    "training file": "name: x\nmodel:\n  seed: 1\n  ub_tp_comm_overlap_cfg:\n" + indented(CLEAN, 2),
    "merge key": CLEAN.replace("fc1_dgrad:", "fc1_dgrad: &split").replace(
        "proj_fprop:\n  method: pipeline", "proj_fprop:\n  <<: *split"
    ),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_other_spellings_give_the_same_configuration(spelling, read):
    assert read(SPELLINGS[spelling]) == read(CLEAN)


@pytest.mark.parametrize(
    ("options", "style", "expected"),
    [
        ({}, "nvfp4", "nvfp4"),
        ({}, None, "exact"),
        ({"fp8_buf": 0}, "nvfp4", "exact"),
        ({"fp8_buf": 1}, "fp8_row", "fp8_row"),
        ({"fp8_buf": 1}, "nvfp4", "mxfp8"),
        ({"fp8_buf": 1}, None, "mxfp8"),
        ({"fp8_buf": 1}, get_format("mxfp4", nonfinite="zero"), "mxfp8(nonfinite=zero)"),
        ({"fp8_buf": 0, "format": "int8_block"}, "nvfp4", "int8_block"),
        ({"format": {"name": "fp8", "element": "e5m2"}}, None, "fp8(element=e5m2)"),
    ],
)
def test_format_wins_then_fp8_buf_then_the_style(options, style, expected):
    config = OverlapConfig({"proj_fprop": options, "fc1_wgrad": options})
    table = cells(config.table(activations=style, grads=style))
    assert table["proj_fprop"][2] == table["fc1_wgrad"][2] == expected


def test_the_table_says_what_each_layer_does(read):
    text = CLEAN.replace("  num_sm:", "  cga_size: 2\n  num_sm:")
    table = cells(str(read(text + "qkv_fprop: {format: mxfp4}\nfc2_wgrad: {format: fp8}\n")))
    saved, beside = "all-gather saved input", "bulk, beside the dgrad matmul"
    assert table["qkv_dgrad"] == [saved, beside, "mxfp4", "cga_size"]
    assert table["qkv_wgrad"] == [
        "reduce-scatter gradient",
        "bulk, beside the wgrad matmul",
        "grads",
    ]
    assert table["fc1_dgrad"] == ["reduce-scatter gradient", "pipeline in 2", "grads"]
    assert table["fc1_wgrad"] == [saved, beside, "activations"]
    assert table["proj_fprop"][1:] == ["pipeline in 12", "activations if FP8, else mxfp8"]
    assert table["proj_wgrad"][1:] == ["bulk, served by proj_dgrad's gather", "grads"]
    assert table["fc2_wgrad"] == ["all-gather gradient", beside, "fp8"]


def test_keys_without_effect_are_reported_once():
    layers = {
        "qkv_fprop": {"num_sm": 1, "num_splits": 8, "aggregate": 1, "is_reduce_scatter": 0},
        "fc2_fprop": {"num_sm": 2, "comm_priority": -1, "format": "fp8", "fp8_buf": 1},
    }
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        config = OverlapConfig(layers)
        OverlapConfig({"fc2_fprop": {"num_splits": 8, "fp8_buf": 1}})
    (warning,) = caught
    assert ": fp8_buf, num_sm, num_splits." in str(warning.message)
    assert warning.filename == __file__
    assert dict(config["qkv_fprop"].ignored) == {"num_sm": 1, "num_splits": 8}


@pytest.mark.parametrize(
    ("name", "keys", "tuning", "ignored"),
    [
        ("qkv_dgrad", {"num_sm": 4, "cga_size": 2}, Tuning(Copying(False, 4)), ["cga_size"]),
        ("qkv_dgrad", {"num_sm": 4, "use_ce": 1}, Tuning(Copying(True)), ["num_sm"]),
        ("qkv_dgrad", {"set_sm_margin": 1, "aggregate": 1}, Tuning(sm_margin=16), ["aggregate"]),
        ("qkv_fprop", {"num_sm": 2, "set_sm_margin": 1}, Tuning(sm_margin=2), []),
        ("qkv_fprop", {"num_sm": 2, "use_ce": 0}, Tuning(Copying(False, 2)), []),
        ("qkv_fprop", {"aggregate": 1, "atomic_gemm": 0}, Tuning(aggregate=True), ["atomic_gemm"]),
        ("fc2_fprop", {"comm_priority": 0, "gemm_priority": 0}, Tuning(), []),
        (
            "fc2_fprop",
            {"comm_priority": 0, "gemm_priority": -1},
            Tuning(Copying(), 0, 0, 0, -1),
            [],
        ),
        ("fc2_fprop", {"num_sm": -1, "comm_priority": 99}, Tuning(), ["comm_priority", "num_sm"]),
    ],
)
def test_a_key_tunes_its_entry_or_is_listed(name, keys, tuning, ignored):
    entry = OverlapConfig({name: keys})[name]
    assert (entry.tuning, [key for key, _ in entry.ignored]) == (tuning, ignored)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("qkv_fporp: {}", "unknown layer 'qkv_fporp' (did you mean 'qkv_fprop'?)"),
        ("FC1_DGRAD: {}", "did you mean 'fc1_dgrad'"),
        ("7: {}", "unknown layer 7"),
        ('"a\\e[2J\\n": {}', r"unknown layer 'a\x1b[2J\n'"),
        ("ub_tp_overlap_cfg: {qkv_fprop: {}}", "did you mean 'ub_tp_comm_overlap_cfg'"),
        (
            "model: {ub_tp_com_overlap_cfg: {fc1_fprop: {}}}",
            "did you mean 'ub_tp_comm_overlap_cfg'",
        ),
        (
            "fc2_fprop: {splits: 2}",
            "entry fc2_fprop: unknown key 'splits' (did you mean 'num_splits'",
        ),
        ("fc2_fprop: {method: ring}", "unknown method 'ring' (did you mean 'ring_exchange'?)"),
        ("fc2_fprop: {method: [bulk]}", "unknown method ['bulk']"),
        ("fc2_fprop: {format: mxpf8}", "unknown format 'mxpf8' (did you mean 'mxfp8'?)"),
        ("fc2_fprop: {format: {name: mxfp4, element: e5m2}}", "does not apply to mxfp4"),
        ("fc2_fprop: {format: 8}", "format must be a name"),
        ("fc2_fprop: {num_splits: 0}", "num_splits must be 1 to 64, but is 0"),
        ("fc2_fprop: {num_splits: 2.5}", "num_splits must be a whole number"),
        ("fc2_fprop: {num_splits: true}", "num_splits must be a whole number"),
        ("fc2_fprop: {num_sm: .inf}", "num_sm must be a whole number"),
        ("fc2_fprop: {fp8_buf: 2}", "fp8_buf must be true, false, 1 or 0, but is 2"),
        ("fc2_fprop: bulk", "expected keys such as 'method: bulk'"),
        ("fc2_fprop:\nmethod: bulk", "method is a key, not a layer"),
        ("fc2_fprop:\n  fc1_fprop: {}", "fc1_fprop is a layer, not a key"),
        ("qkv_fprop: {method: pipeline}", "is an all-gather; use ring_exchange or bulk"),
        ("qkv_wgrad: {method: ring_exchange}", "cannot split a weight gradient's matmul"),
        ("qkv_dgrad: {method: external}", "external is for proj_wgrad and fc2_wgrad"),
        ("qkv_fprop: {is_reduce_scatter: 1}", "is_reduce_scatter contradicts"),
        ("fc1_dgrad: {method: pipeline}\nfc1_wgrad: {method: bulk}", "remove fc1_wgrad"),
        ("fc1_dgrad: {}\n\n'fc1_dgrad': {}", "line 3: 'fc1_dgrad' repeats line 1"),
        ("fc1_dgrad:\n  num_sm: 1\n  num_sm: 2", "line 3: 'num_sm' repeats line 2"),
        ("ub_tp_comm_overlap_cfg:\nqkv_fprop: {}", "qkv_fprop lies outside"),
        ("ub_tp_comm_overlap_cfg: ${tp_overlap}", "expected a mapping of layers"),
        ("a: {ub_tp_comm_overlap_cfg: }\nb: {tp_comm_overlap_cfg: }", "found both 'a.ub_tp"),
        ("- qkv_fprop", "expected a mapping of layers"),
        ("# nothing\n", "is empty"),
        ("qkv_fprop:\n\tmethod: bulk", "line 2: while scanning"),
        ("qkv_fprop:\n  method:\xa0bulk\n  num_sm: 1", "has a no-break space"),
        ("qkv_fprop: {method: \uff42\uff55\uff4c\uff4b}", "did you mean 'bulk'"),
        ("qkv_fprop: {}\n---\nfc1_fprop: {}", "expected a single document"),
        ("qkv_fprop: !!python/object/apply:os.getpid []", "could not determine a constructor"),
        ("qkv_fprop: {num_sm: 2024-13-45}", "'2024-13-45' is not a valid timestamp"),
        ("qkv_fprop: {use_ce: !!bool maybe}", "'maybe' is not a valid bool"),
        ("# Größe\n{}".encode("cp1252"), "save it as UTF-8"),
        ("[" * 5000, "nested deeper than the limit of 32"),
        ("a: &a {b: *a}", "the alias *a contains itself"),
        ("a: &a 1\nb: [" + "*a," * 257 + "]", "over the limit of 256 aliases"),
        (
            "a0: &a0 {x: 1}\n"
            + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(40)),
            "over the limit of 50000 values",
        ),
        ("#" * loading.MAX_FILE_BYTES + "\n{}", "larger than the limit of 128.00 KiB"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_a_bad_file_is_named_with_the_cause(text, cause, read):
    with pytest.raises(ValueError, match=rf"ub\.yaml.*{re.escape(cause)}"):
        read(text)


@pytest.mark.parametrize("text", ["defaults: [base]\ntrainer: {devices: 8}", "model: {layers: 2}"])
def test_a_file_without_layers_gets_no_spelling_hint(text, read):
    with pytest.raises(ValueError, match=r"there is no layer .* is this the right file") as raised:
        read(text)
    assert "did you mean" not in str(raised.value)


def test_a_mapping_that_contains_itself_is_refused():
    loop = {}
    loop["model"] = loop
    with pytest.raises(ValueError, match="nested deeper"):
        OverlapConfig(loop)


def test_looking_up_a_misspelt_layer_names_the_nearest():
    with pytest.raises(KeyError, match="did you mean 'proj_dgrad'"):
        OverlapConfig()["prj_dgrad"]
    assert "prj_dgrad" not in OverlapConfig()
