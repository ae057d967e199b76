"""launch/nodes.sh, with small programs in torchrun's place. test_traffic.py runs real jobs."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import pytest

PRELUDE = """\
import json, os, socket, sys, time
node = int(os.environ["FP8COMM_NODE"].removeprefix("node"))

def say(*values):
    os.write(1, (json.dumps(values) + "\\n").encode())

def connect(address):
    while True:
        try:
            return socket.create_connection((address, 5000))
        except ConnectionRefusedError:
            time.sleep(0.02)
"""


@pytest.fixture
def program(tmp_path):
    def write(body):
        path = tmp_path / "in place of python"
        path.write_text(f"#!{sys.executable} -S\n{PRELUDE}{textwrap.dedent(body)}")
        path.chmod(0o755)
        return path

    return write


@pytest.fixture
def rank_program(program):
    """A program that starts its node's ranks as torchrun does, and runs `body` on each."""
    torchrun = """
        import subprocess
        if "LOCAL_RANK" not in os.environ:
            count = int(sys.argv[sys.argv.index("--nproc-per-node") + 1])
            settings = [{**os.environ, "LOCAL_RANK": str(rank)} for rank in range(count)]
            command = [os.environ["PYTHON_EXEC"], *sys.argv[-2:]]
            ranks = [subprocess.Popen(command, env=setting) for setting in settings]
            sys.exit(max(rank.wait() for rank in ranks))
        rank = int(os.environ["LOCAL_RANK"])
    """
    return lambda body: program(textwrap.dedent(torchrun) + textwrap.dedent(body))


def said(result):
    assert result.returncode == 0, result.stderr
    return sorted(map(json.loads, result.stdout.splitlines()))


def counters(stderr):
    lines = re.findall(r"node\d+ eth0: sent (\d+) bytes, received (\d+) bytes", stderr)
    return [(int(sent), int(received)) for sent, received in lines]


def processes_in(namespaces):
    def namespace(link):
        try:
            return os.readlink(link)
        except OSError:
            return None

    return [link for link in Path("/proc").glob("[0-9]*/ns/net") if namespace(link) in namespaces]


def test_each_node_gets_its_seat_and_the_arguments_untouched(nodes, program):
    job = ["-m", "train", "a b", "", "$HOME `id`; *", "--rate", "--nodes=9", "--", "two\nlines"]
    python = program("say(node, os.readlink('/proc/self/ns/net'), sys.argv[1:])")
    seen = said(nodes("--ranks-per-node=3,1,2", *job, python=python))

    assert [node for node, _, _ in seen] == [0, 1, 2]
    assert len({os.readlink("/proc/self/ns/net"), *(net for _, net, _ in seen)}) == 4
    for (node, _, arguments), ranks in zip(seen, "312", strict=True):
        assert arguments[-len(job) :] == job
        assert f"--nnodes 3 --node-rank {node} --nproc-per-node {ranks}" in " ".join(arguments)


def test_only_traffic_between_nodes_is_counted(nodes, program):
    python = program("""
        import threading
        if node == 0:
            server = socket.create_server(("10.0.0.1", 5000))
            threading.Thread(target=lambda: connect("10.0.0.1").sendall(bytes(8_000_000))).start()
            say(sum(len(server.accept()[0].makefile("rb").read()) for _ in range(2)))
        else:
            connect("10.0.0.1").sendall(bytes(2_000_000))
    """)
    result = nodes("--rate", "none", "job", python=python)

    assert said(result) == [[10_000_000]]
    (answered, received), (sent, _) = counters(result.stderr)
    assert 2_000_000 < received < 2_500_000 and 2_000_000 < sent < 2_500_000
    assert answered < 100_000


@pytest.mark.parametrize(
    "rate, shown", [("1gbit", "1Gbit"), ("10Gbit", "10Gbit"), ("2.5gbit", "2500Mbit")]
)
def test_the_kernel_is_given_the_rate(nodes, program, rate, shown):
    python = program("say(os.popen('tc qdisc show dev eth0').read())")
    queues = said(nodes("--rate", rate, "job", python=python))
    assert len(queues) == 2 and all(f"rate {shown} " in queue for (queue,) in queues)


def test_two_senders_share_the_receivers_link(nodes, program):
    python = program("""
        if node == 0:
            server = socket.create_server(("10.0.0.1", 5000))
            peers = [server.accept()[0] for _ in range(2)]
            start = time.monotonic()
            for peer in peers:
                peer.send(b"!")
            say(sum(len(peer.makefile("rb").read()) for peer in peers), time.monotonic() - start)
        else:
            link = connect("10.0.0.1")
            link.recv(1)
            link.sendall(bytes(2_000_000))
    """)
    ((nbytes, seconds),) = said(nodes("--nodes", 3, "--rate", "100mbit", "job", python=python))
    # A busy machine can only be slower. The link lets a burst of 25 kB through at once.
    assert nbytes == 4_000_000 and 8 * (nbytes - 25_000) / seconds <= 100e6


def test_each_rank_has_its_own_inner_limit_and_no_peer_memory(nodes, rank_program):
    python = rank_program("""
        names = "PEER_MEMORY", "BENCH_RATE", "BENCH_INNER_RATE"
        settings = [os.environ[f"FP8COMM_{name}"] for name in names]
        queue = os.popen("tc qdisc show dev inner0").read()
        say(node, rank, os.readlink("/proc/self/ns/net"), queue, settings, sys.argv[1:])
    """)
    options = "--ranks-per-node=2,1", "--inner-rate=50mbit"
    seen = said(nodes(*options, "--help me", "a b", python=python))

    assert [row[:2] for row in seen] == [[0, 0], [0, 1], [1, 0]]
    assert len({row[2] for row in seen}) == 3
    for *_, queue, settings, arguments in seen:
        assert "rate 50Mbit burst 20000b " in queue
        assert settings == ["0", "1gbit", "50mbit"] and arguments == ["--help me", "a b"]


def test_neighbours_take_the_inner_link_and_share_the_nodes_link(nodes, rank_program):
    python = rank_program("""
        def receive(server, senders):
            peers = [server.accept()[0] for _ in range(senders)]
            start = time.monotonic()
            for peer in peers:
                peer.send(b"!")
            nbytes = sum(len(peer.makefile("rb").read()) for peer in peers)
            say(nbytes, time.monotonic() - start)

        def send(address, nbytes):
            with connect(address) as link:
                link.recv(1)
                link.sendall(bytes(nbytes))

        if node == 1:
            receive(socket.create_server(("10.2.0.1", 5000)), 2)
        elif rank == 0:
            receive(socket.create_server(("10.1.0.1", 5000)), 1)
            send("10.2.0.1", 1_000_000)
        else:
            send("10.1.0.1", 500_000)
            send("10.2.0.1", 1_000_000)
    """)
    options = "--ranks-per-node", "2,1", "--rate", "100mbit", "--inner-rate", "20mbit"
    result = nodes(*options, "job", python=python)

    (near, near_seconds), (far, far_seconds) = said(result)
    assert near == 500_000 and 8 * (near - 20_000) / near_seconds <= 20e6
    assert far == 2_000_000 and 8 * (far - 25_000) / far_seconds <= 100e6
    assert 2_000_000 < counters(result.stderr)[0][0] < 2_400_000


def test_a_failing_node_gives_the_status_and_ends_everything(nodes, program, tmp_path):
    python = program(f"""
        say(os.readlink("/proc/self/ns/net"))
        os.system("setsid sleep 600 &")
        if node == 0:
            open({str(tmp_path / "ready")!r}, "w")
            time.sleep(600)
        while not os.path.exists({str(tmp_path / "ready")!r}):
            time.sleep(0.02)
        sys.exit(7)
    """)
    result = nodes("job", python=python)

    namespaces = [json.loads(line)[0] for line in result.stdout.splitlines()]
    assert result.returncode == 7 and len(namespaces) == len(counters(result.stderr)) == 2
    assert not processes_in(namespaces)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_the_host_is_untouched_and_a_signal_leaves_nothing(nodes, nodes_script, program, stop):
    def host():
        links = [line.split(":")[0] for line in Path("/proc/net/dev").read_text().splitlines()]
        return links, Path("/etc/hosts").read_text(), Path("/proc/self/mounts").read_text()

    python = program("""
        import signal
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(say("told to stop")))
        say(os.readlink("/proc/self/ns/net"))
        time.sleep(600)
    """)
    before = host()
    with subprocess.Popen(
        [nodes_script, "job"],
        env={**os.environ, "PYTHON": str(python)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        # A shell starts its background jobs with Ctrl-C ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as script:
        namespaces = [json.loads(script.stdout.readline())[0] for _ in range(2)]
        during, running = host(), processes_in(namespaces)
        os.killpg(script.pid, stop)
        stdout, stderr = script.communicate(timeout=60)

    assert running and before == during == host()
    assert script.returncode == (-stop if stop == signal.SIGKILL else 128 + stop)
    assert stdout.count("told to stop") == len(counters(stderr)) == 2
    deadline = time.monotonic() + 10
    while processes_in(namespaces):
        assert time.monotonic() < deadline


@pytest.mark.parametrize(
    "arguments, message",
    [
        ([], "no job"),
        (["--nodes", "251", "job"], "from 1 to 250"),
        (["--nodes", "a[$(id)]", "job"], "but got a[$(id)]"),
        (["--nodes", "3", "--ranks-per-node", "2,1", "job"], "lists 2 nodes"),
        (["--ranks-per-node", "0", "job"], "from 1 to 999"),
        (["--rate", "1gbps", "job"], "such as 1gbit"),
        (["--rate", "0mbit", "job"], "from 1mbit"),
        (["--rate"], "needs a value"),
        (["--inner-rate", "fast", "job"], "--inner-rate takes a value such as 1gbit"),
        (["--inner-rate", "1gbit", "--no-python", "job"], "which --no-python prevents"),
    ],
)
def test_bad_options_are_refused(nodes_script, arguments, message):
    result = subprocess.run([nodes_script, *arguments], capture_output=True, text=True)
    assert result.returncode == 2 and message in result.stderr


@pytest.mark.skipif(os.getuid() != 0, reason="the other tests already run without root")
@pytest.mark.parametrize("options", [(), ("--inner-rate", "1gbit")])
def test_it_needs_no_root(nodes, nodes_script, options):
    nobody = {"user": 65534, "group": 65534, "extra_groups": [], "cwd": "/"}
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        result = subprocess.run(
            [shutil.copy(nodes_script, folder), *options, "job"],
            env={"PATH": os.defpath, "PYTHON": "echo"},
            capture_output=True,
            text=True,
            **nobody,
        )
    if result.returncode == 69:
        pytest.skip(result.stderr)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("job\n") == len(counters(result.stderr)) == 2


def test_without_namespaces_it_says_what_to_do(nodes, tmp_path, monkeypatch):
    (tmp_path / "unshare").write_text("#!/bin/sh\necho Operation not permitted >&2; exit 1\n")
    (tmp_path / "unshare").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    result = nodes("job")
    assert result.returncode == 69
    assert "Operation not permitted" in result.stderr and "user namespaces" in result.stderr
