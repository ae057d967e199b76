"""Weight sync into vLLM's own wheel. The cases are in vllm_on_cpu/__main__.py."""

import sys

import pytest

from tests.frameworks.environments import Environment

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.version_info < (3, 11), reason="vLLM needs Python 3.11"),
]

# Its own requirements would bring torch for CUDA, and gigabytes of kernels.
IMPORTED = """blake3==1.0.12 cachetools==8.0.5 cbor2==6.3.0 cloudpickle==3.1.3 einops==0.8.2
fastapi==0.136.3 ijson==3.6.0 llguidance==1.7.6 loguru==0.8.0 meteorjson==3.13.0
mistral-common==1.13.1 msgspec==0.23.0 openai==3.77.0 oss-harmony==0.0.12
partial-json-parser==0.2.1.1.post7 prometheus-client==0.27.0 py-cpuinfo==9.0.0 pybase64==1.6.0
pyzmq==27.3.0 sentencepiece==0.2.3 setproctitle==1.3.8 uvicorn==0.58.0 uvloop==0.24.0
model-hosting-container-standards==0.1.16 prometheus-fastapi-instrumentator==8.1.1
python-multipart==0.0.37 watchfiles==1.3.0"""
WHEELS = "vllm==0.36.0 xgrammar==0.2.9 apache-tvm-ffi==0.1.11 compressed-tensors==0.20.1"
VLLM = Environment("vllm", tuple(IMPORTED.split()), tuple(WHEELS.split()))

CASES = """dense-1 dense-2 experts-1 experts-2 fp8-1 fp8-2 lora-1 lora-2 expert-parallel llama
fp8-checkpoint server failures-direct failures-layerwise joining folder prefix-cache misfits
unfilled other-trainer"""


@pytest.fixture(scope="module")
def reports(request, tmp_path_factory):
    """The output of each selected case, from one job."""
    selected = [x.callspec.params["case"] for x in request.session.items if x.path == request.path]
    folder = tmp_path_factory.mktemp("vllm")
    variables = {"VLLM_CACHE_ROOT": str(folder), "VLLM_LOGGING_LEVEL": "WARNING"}
    output = VLLM.run(
        "-m", "tests.frameworks.vllm_on_cpu", *selected, cwd=folder, env=variables, timeout=1800
    )
    return dict(part.split("\n", 1) for part in output.split("\n=== ")[1:])


@pytest.mark.parametrize("case", CASES.split())
def test_the_engine_equals_a_fresh_load(reports, case):
    print(reports[case])
    assert f"--- {case} passed" in reports[case]


if __name__ == "__main__":
    output = VLLM.run(
        "-m", "tests.frameworks.vllm_on_cpu.reload_time", env={"VLLM_CACHE_ROOT": "."}
    )
    print(*(line for line in output.splitlines() if "send_weights" in line), sep="\n")
