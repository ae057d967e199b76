"""Each page's Python examples run as one script; a block titled "not run" is left out."""

import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
MAX_PAGES, MAX_WORDS = 14, 22_000
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]


def examples(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    script = examples(page)
    (tmp_path / "example.py").write_text(script)
    launcher = TORCHRUN if "init_process_group" in script else []
    job = subprocess.run(
        [sys.executable, *launcher, "example.py"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert job.returncode == 0, job.stdout + job.stderr


class MetaForCuda(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if kwargs and str(kwargs.get("device")).startswith("cuda"):
            kwargs = kwargs | {"device": "meta"}
        return function(*args, **kwargs or {})


def test_with_gpus_the_readme_gives_nccl_no_cpu_tensor(monkeypatch):
    calls = mock.Mock()
    calls.fp8comm.all_gather.return_value.dequantize.return_value.dtype = torch.bfloat16
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setitem(sys.modules, "fp8comm", calls.fp8comm)
    monkeypatch.setattr("torch.distributed.fsdp.fully_shard", lambda module: module)
    monkeypatch.setattr(torch.distributed, "init_process_group", calls.init)
    monkeypatch.setattr(torch.distributed, "destroy_process_group", calls.destroy)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "set_device", calls.set_device)
    with MetaForCuda():
        exec(examples(ROOT / "README.md"), {})
    assert calls.fp8comm.all_gather.call_args.args[0].is_meta
    assert calls.fp8comm.register.call_args.args[0].weight.is_meta
    assert calls.mock_calls[:2] == [mock.call.set_device(1), mock.call.init("nccl")]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_manual_stays_short():
    words = {page.name: len(page.read_text().split()) for page in ROOT.glob("docs/**/*.md")}
    assert len(words) <= MAX_PAGES, f"merge some of {sorted(words)}"
    del words["api.md"]
    assert sum(words.values()) <= MAX_WORDS, f"shorten some of {words}"


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\|.*\]\((docs/\w+\.md)\)", (ROOT / "README.md").read_text(), re.M)
    assert {ROOT / path for path in listed} == set(ROOT.glob("docs/*.md"))
