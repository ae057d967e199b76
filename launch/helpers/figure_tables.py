"""Write the results of launch/figures.sh into docs/performance.md, between its markers.

PYTHONPATH=launch python -m helpers.figure_tables RESULTS_FOLDER PAGE
"""

import json
import os
import re
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fp8comm import _text
from fp8comm.cli.bench.report import duration, grouped
from helpers import pages

LINKS = {
    "1gbit": "1 Gbit/s",
    "2x2": "1 Gbit/s, 2 nodes of 2 ranks",
    "10gbit": "10 Gbit/s",
    "loopback": "one host",
}
FSDP_STEPS = (
    ("fsdp", "1 Gbit/s", 1),
    ("fsdp_16", "1 Gbit/s", 16),
    ("fsdp_loopback", "one host", 1),
)
BOTH_LINKS = {
    "inner_fast": "4 times the network's",
    "inner_equal": "the network's",
    "inner_within": "the network's, with `within_nodes`",
}
AUTO_LINKS = {
    "auto_100mbit": "100 Mbit/s",
    "auto_1gbit": "1 Gbit/s",
    "auto_10gbit": "10 Gbit/s",
    "auto_host": "one host",
    "auto_reference": "one host, reference kernels",
}
FORMATS = ("int8_cubic", "mxfp8", "nvfp4", "int4_hadamard")

Row = dict[str, object]


class Measurements:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def read(self, part: str) -> dict[str, Any]:
        return json.loads((self._folder / f"{part}.json").read_text())

    def __getitem__(self, part: str) -> list[dict[str, Any]]:
        return self.read(part)["results"]


def times(ratio: float | None) -> str:
    return "–" if ratio is None else f"{ratio:.{2 if ratio < 10 else 0}f}×"


def size(nbytes: int) -> str:
    return _text.size(nbytes).replace(".00", "")


def hardware(results: Measurements) -> Iterator[Row]:
    settings = results.read("kernels")["settings"]
    yield {
        "processor": settings["device"],
        "cores": os.cpu_count(),
        "instructions": settings["instructions"],
        "torch": settings["torch"],
    }


def auto(results: Measurements) -> Iterator[Row]:
    for part, link in AUTO_LINKS.items():
        row: Row = {"link": link}
        for result in results[part]:
            is_stock = result["quantized"] == "nothing"
            row[result["under"]] = times(result["times_better"]) + " (stock)" * is_stock
        keys = "choosing_seconds", "large_choosing_seconds"
        seconds = max(result[key] or 0 for result in results[part] for key in keys)
        yield row | {"registering": f"{seconds:.1f} s"}


def collectives(results: Measurements) -> Iterator[Row]:
    for part, link in LINKS.items():
        for name, rows in grouped(results[part], "collective").items():
            sweeps = grouped(rows, "format")
            row: Row = {"link": link, "collective": f"`{name}`"}
            row |= {base: duration(sweeps[base][-1]["seconds"]) for base in ("stock", "exact")}
            for fmt in FORMATS:
                last = sweeps[fmt][-1]
                row[f"`{fmt}`"] = f"{duration(last['seconds'])} (**{times(last['speedup'])}**)"
            over_stock = times(sweeps["int8_cubic"][-1]["speedup_over_stock"])
            yield row | {"`int8_cubic` vs stock": over_stock}


def estimates(results: Measurements) -> Iterator[Row]:
    for result in results["estimate"]:
        yield {
            "in a node": result["inner_link"],
            "a node's link": result["link"],
            "gather": times(result["all_gather"]),
            "reduce-scatter": times(result["reduce_scatter"]),
            "with `within_nodes`": times(result["reduce_scatter_within_nodes"]),
        }


def both_links(results: Measurements) -> Iterator[Row]:
    for part, rate in BOTH_LINKS.items():
        for result in grouped(results[part], "format")["int8_cubic"]:
            yield {
                "a rank's inner rate": rate,
                "collective": f"`{result['collective']}`",
                "over the ring": times(result["speedup_over_ring"]),
                "time, of the model's": times(result["times_model"]),
            }


def peer_memory(results: Measurements) -> Iterator[Row]:
    for mapped, sockets, where in (
        ("loopback", "sockets", "one host"),
        ("2x2_10gbit", "2x2_sockets", "10 Gbit/s, 2 nodes of 2 ranks"),
    ):
        after = {(row["collective"], row["size"], row["format"]): row for row in results[mapped]}
        for before in grouped(results[sockets], "format")["mxfp8"]:
            result = after[before["collective"], before["size"], "mxfp8"]
            over_mpi = result.get("speedup_over_mpi")
            yield {
                "ranks": where,
                "collective": f"`{result['collective']}`",
                "size": size(result["size"]),
                "sockets": duration(before["seconds"]),
                "of stock's": times(1 / before["speedup_over_stock"]),
                "peer memory": duration(result["seconds"]),
                "of stock's ": times(1 / result["speedup_over_stock"]),
                "of MPICH's": times(over_mpi and 1 / over_mpi),
            }


def fsdp(results: Measurements) -> Iterator[Row]:
    for part, link, tokens in FSDP_STEPS:
        for result in results[part]:
            yield {
                "link": link,
                "tokens": tokens,
                **formats(result, "weights", "grads"),
                **step(result),
            }


def fsdp_memory(results: Measurements) -> Iterator[Row]:
    stock, *_ = measured = results["fsdp_memory"]
    for result in measured:
        peak = result["peak_bytes"]
        ratio = times(peak / stock["peak_bytes"])
        yield formats(result, "weights", "grads") | {
            "gathers": result["gathers"],
            "peak": size(peak),
            "of stock's": ratio,
        }


def hsdp(results: Measurements) -> Iterator[Row]:
    for result in results["hsdp"]:
        between = {"bytes between nodes": f"{result['times_exact']:.3f}×"}
        yield formats(result, "weights", "grads", "replicas") | step(result) | between


def formats(result: dict[str, Any], *sides: str) -> Row:
    return {side: "stock" if result[side] == "stock" else f"`{result[side]}`" for side in sides}


def step(result: dict[str, Any]) -> Row:
    return {
        "gathers": result["gathers"],
        "step": duration(result["seconds"]),
        "speed-up": times(result["speed_up"]),
        "over stock": times(result["speed_up_over_stock"]),
    }


def activations(results: Measurements) -> Iterator[Row]:
    for work, rows in grouped(results["activations"][:-1], "work").items():
        stock, exact, *others = rows
        row: Row = {"through": f"`{work}`"}
        row |= {result["format"]: duration(result["seconds"]) for result in (stock, exact)}
        for result in others:
            row[f"`{result['format']}`"] = (
                f"{duration(result['seconds'])} (**{times(result['speed_up'])}**)"
            )
        yield row


def passing(results: Measurements) -> Iterator[Row]:
    yield {"added to a call that passes through": duration(results["activations"][-1]["seconds"])}


def push(results: Measurements) -> Iterator[Row]:
    for trainers, part in (("1", "push"), ("2", "push_sharded")):
        first, *later = results[part]
        for steps, rows in (("the first", [first]), (f"{len(later)} more", later)):
            row: Row = {"trainers": trainers, "pushes": steps}
            for title, key, show in (
                ("changed", "share", "{:.1%}".format),
                ("bytes for each", "bytes_per_change", "{:.2f}".format),
                ("push", "seconds", duration),
                ("broadcast", "broadcast_seconds", duration),
                ("speed-up", "speed_up", times),
            ):
                values = [result[key] for result in rows]
                row[title] = show(statistics.median(values))
                if len(rows) > 1 and key in ("share", "speed_up"):
                    row[title] += f" ({show(min(values))} to {show(max(values))})"
            yield row


def weights(results: Measurements) -> Iterator[Row]:
    for result in results["weights"]:
        yield {
            "trainer": result["dtype"],
            "changed": f"{result['share']:.1%}",
            "bytes for each": f"{result['bytes_per_change']:.2f}",
            "of the dense bytes": f"{result['times_dense']:.4f}×",
            "find": times(result["find_times_copy"]),
            "apply": times(result["apply_times_copy"]),
            "audit, of a step": f"{result['audit_share']:.0%}",
        }


def overlap(results: Measurements) -> Iterator[Row]:
    for result in results["overlap"]:
        row: Row = {key: f"`{result[key]}`" for key in ("operation", "method")}
        for phase in ("matmul", "transfer", "in_turn", "overlapped"):
            row[phase.replace("_", " ")] = duration(result[f"{phase}_seconds"])
        yield row | {"ratio": times(result["ratio"])}


def kernels(results: Measurements) -> Iterator[Row]:
    parts = {"kernels": ""}
    if results.read("kernels")["settings"]["instructions"] == "avx512":
        parts["avx2"] = ", AVX2"
    for fmt, (quantize, *_) in grouped(results["kernels"], "format").items():
        row: Row = {"format": f"`{fmt}`"}
        for part, suffix in parts.items():
            for result in grouped(results[part], "format")[fmt]:
                row[result["kernel"] + suffix] = times(result["times_copy"])
        yield row | {"both copies": times(quantize.get("both_times_one"))}


def narrow(results: Measurements) -> Iterator[Row]:
    for fmt, rows in grouped(results["narrow"], "format").items():
        ratios = {result["kernel"]: times(result["narrow_times_wide"]) for result in rows}
        yield {"format": f"`{fmt}`", **ratios}


def torchao(results: Measurements) -> Iterator[Row]:
    for fmt, rows in grouped(results["torchao"], "format").items():
        ratios = {result["kernel"]: times(result.get("torchao_times_native")) for result in rows}
        yield {"format": f"`{fmt}`", **ratios}


def memory(results: Measurements) -> Iterator[Row]:
    for result in results["memory"]:
        if result["size"] > results["memory"][0]["size"]:
            yield {
                "collective": f"`{result['collective']}`",
                "call": result["call"],
                "extra memory": size(result["extra_bytes"]),
                "of bytes sent and received": times(result["times_packed"]),
                "memory per byte": times(result["memory_growth"]),
                "time per byte": times(result["time_growth"]),
            }


def plans(results: Measurements) -> Iterator[Row]:
    for ranks, rows in grouped(results["plans"], "ranks").items():
        yield {"ranks": ranks} | {
            f"`{row['collective']}`": f"{duration(row['seconds'])}, {row['launches']} launches"
            for row in rows
        }


def latency(results: Measurements) -> Iterator[Row]:
    for result in results["plans"]:
        if "times_stock" in result:
            row: Row = {"collective": f"`{result['collective']}`"}
            yield row | {
                "time": duration(result["call_seconds"]),
                "of stock's": times(result["times_stock"]),
            }


def fill(page: str, results: Measurements) -> str:
    for rows in (
        estimates,
        auto,
        both_links,
        hardware,
        collectives,
        peer_memory,
        fsdp,
        fsdp_memory,
        hsdp,
        activations,
        passing,
        push,
        weights,
        overlap,
        kernels,
        narrow,
        torchao,
        memory,
        plans,
        latency,
    ):
        try:
            table = pages.table(rows(results))
        except FileNotFoundError as missing:
            print(f"Left the table {rows.__name__} as it was: no {missing.filename}")
            continue
        old = re.search(rf"<!-- {rows.__name__} -->\n(.*?)\n<!-- end -->", page, re.DOTALL)
        if old is None:
            raise ValueError(f"the page has no <!-- {rows.__name__} --> ... <!-- end -->")
        page = f"{page[: old.start(1)]}\n{table}\n{page[old.end(1) :]}"
    return page


if __name__ == "__main__":
    folder, path = map(Path, sys.argv[1:])
    path.write_text(fill(path.read_text(encoding="utf-8"), Measurements(folder)), encoding="utf-8")
