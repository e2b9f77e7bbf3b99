"""What real clients see of a job."""

import contextlib
import fcntl
import itertools
import json
import os
import pty
import re
import select
import signal
import socket
import ssl
import struct
import subprocess
import termios
import urllib.error
import urllib.parse
import urllib.request

import grpc
import numpy as np
import pyte
import pytest
from clients import Client
from grpc_health.v1 import health_pb2, health_pb2_grpc
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace, TrackEvent
from runs import (
    PROGRAM,
    ROOT,
    SMALL_GPT,
    Command,
    checkpoints_of,
    metrics_of,
    shardwright,
    status_of,
    steps_of,
    wait_until,
)
from small import UNPACKED, Model, resumed, running
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

PROMETHEUS = UNPACKED / "bin"


def get(url, token=None, trust=None):
    request = urllib.request.Request(
        url, headers={"Authorization": f"Bearer {token}"} if token else {}
    )
    handlers = [urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=trust)]
    return urllib.request.build_opener(*handlers).open(request).read().decode()


@pytest.mark.parametrize("flags", [[], ["--tls"]])
def test_every_rpc_needs_the_token(model, out, flags):
    with model.start(out, *flags) as job:
        address = running(job, out)["workers"][0]["address"]
        for client, count in ((Client(out), 6), (Client(out, address), 5)):
            assert len(client.methods) == count + 3  # With health's two, and reflection.
            for path, token in itertools.product(client.methods, [None, "0" * 32]):
                metadata = [("authorization", f"Bearer {token}")] if token else []
                with pytest.raises(grpc.RpcError) as refusal:
                    next(client.channel.stream_stream(path)(iter([b""]), metadata=metadata))
                assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED, path
            health = health_pb2_grpc.HealthStub(client.channel)
            request = health_pb2.HealthCheckRequest()
            for answer in (
                health.Check(request, metadata=client.metadata),
                next(health.Watch(request, metadata=client.metadata)),
            ):
                assert answer.status == health_pb2.HealthCheckResponse.SERVING
        if flags:
            plain = grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])
            with pytest.raises(grpc.RpcError) as refusal:
                health_pb2_grpc.HealthStub(plain).Check(request, metadata=client.metadata)
            assert refusal.value.code() == grpc.StatusCode.UNAVAILABLE
        running(job, out)


def test_a_worker_answers_while_it_is_stuck(model, out):
    with model.start(out, "--devices", 2) as job:
        first, second = running(job, out)["workers"]
        worker = Client(out, first["address"])
        streamed = list(itertools.islice(worker.call("StreamMetrics"), 5))
        assert np.diff([each.step for each in streamed]).tolist() == [1] * 4
        running(job, out, 3)
        for each in streamed:
            assert each.scalars["loss"] == metrics_of(out)[each.step - 1]["loss"]

        os.kill(second["pid"], signal.SIGSTOP)
        job.wait_for(lambda: status_of(out)["workers"][1]["silent_seconds"] > 5, "silence")
        status = worker.call("GetStatus")
        assert (status.rank, status.pid) == (0, first["pid"])
        assert status.activity == worker.call("GetActivity")
        assert status.activity.kind == status.activity.COMMUNICATING
        assert status.activity.op.startswith("all_reduce")
        assert status.activity.step == status.last_step.step + 1
        memory = worker.call("GetMemory")
        assert memory.arena_bytes == first["planned"]["arena_bytes"] < memory.resident_bytes
        assert re.search(
            r"waiting in all_reduce.*\n.*no answer for \d+ s", shardwright("status", out)
        )
        printed = shardwright("trace", out, "--timeout", 1, "-o", out / "stuck.json")
        assert "rank 1 on" in printed
        assert "now waiting in all_reduce" in (out / "stuck.json").read_text()
        os.kill(second["pid"], signal.SIGCONT)
        running(job, out, 3)


def test_save_and_stop(model, out):
    with model.start(out, "--devices", 2) as job:
        before = running(job, out)["step"]
        (step,) = re.findall(r"Saved step (\d+)", shardwright("save", out))
        assert checkpoints_of(out) == [int(step)]
        assert int(step) >= before
        running(job, out, 3)
        assert Client(out).call("Save").step == checkpoints_of(out)[1]
        assert "Stopped after step" in shardwright("stop", out)
        assert status_of(out)["state"] == "stopped"
        assert checkpoints_of(out)[-1] == steps_of(out)
        job.finish(75)
    for command in ("save", "stop", "trace"):
        assert "has ended: stopped" in shardwright(command, out, status=2)


def test_perfetto_reads_a_trace_of_all_ranks(tmp_path, out):
    name = 'my "op" \\ <b>é\x1b[2J'
    with Model(tmp_path, name=name, stages=2).start(out, "--devices", 4) as job:
        running(job, out, 5)
        shardwright("trace", out, "--steps", 2)
        shardwright("trace", out, "--steps", 2, "--output", out / "events.JSON")

    trace = Trace.FromString((out / "trace.pftrace").read_bytes())
    size = trace.ByteSize()
    trace.DiscardUnknownFields()
    assert trace.ByteSize() == size
    tracks = {
        p.track_descriptor.uuid: p.track_descriptor
        for p in trace.packet
        if p.HasField("track_descriptor")
    }
    names, stacks, times = {}, {}, {}
    for packet in trace.packet:
        if not packet.HasField("track_event"):
            continue
        event = packet.track_event
        rank = int(tracks[tracks[event.track_uuid].parent_uuid].process.process_name.split()[1])
        assert packet.timestamp >= times.get(rank, 0)
        times[rank] = packet.timestamp
        stack = stacks.setdefault(rank, [])
        if event.type == TrackEvent.TYPE_SLICE_END:
            stack.pop()
            continue
        assert len(stack) == (0 if event.categories == ["step"] else 1)
        stack.append(event.name)
        names.setdefault(rank, []).append(event.name)
    assert stacks == {rank: [] for rank in range(4)}
    for rank in range(4):
        assert sum(each.startswith("step ") for each in names[rank]) == 2
        assert any(re.match(r"wait for send .* from stage 0 to 1", each) for each in names[rank])
    assert any(name in each for each in names[0])

    events = json.loads((out / "events.JSON").read_text())["traceEvents"]
    assert len({event["pid"] for event in events if event["ph"] == "X"}) == 4
    assert any(name in event["name"] for event in events)


def test_tensorboard_reads_each_step_once(model, out):
    with model.start(out, "--save-every", 300, "--restarts", 1) as job:
        job.wait_for(lambda: checkpoints_of(out) and steps_of(out) % 300 > 20, "a checkpoint")
        os.kill(status_of(out)["workers"][0]["pid"], signal.SIGKILL)
        resumed(job)
        running(job, out)
        shardwright("stop", out)
    assert len(list(out.glob("tensorboard/*"))) == 2
    events = EventAccumulator(str(out / "tensorboard"), {"scalars": 0}).Reload()
    for tag in ("loss", "grad_norm", "lr", "step_ms", "tokens_per_s"):
        expected = [(line["step"], np.float32(line[tag])) for line in metrics_of(out)]
        assert [(event.step, event.value) for event in events.Scalars(tag)] == expected


def test_prometheus_scrapes_what_the_dashboard_shows(tmp_path, out):
    if not PROMETHEUS.exists():
        pytest.skip("Prometheus is not unpacked")
    model = Model(tmp_path / 'a "b" \\ {c}\nd')
    with model.start(
        out, "--devices", 2, "--metrics-port", 0, "--save-every", 50, "--keep-last", 1
    ) as job:
        url = running(job, out)["metrics_url"]
        job.wait_for(lambda: checkpoints_of(out), "a checkpoint")
        token = (out / "job.token").read_text()
        assert (out / "job.token").stat().st_mode & 0o077 == 0
        for wrong in (None, token[:-1]):
            with pytest.raises(urllib.error.HTTPError, match="401"):
                get(url, wrong)
        subprocess.run(
            [PROMETHEUS / "promtool", "check", "metrics"],
            input=get(url, token),
            text=True,
            check=True,
        )
        target = urllib.parse.urlsplit(url)
        assert "in use" in model.run(tmp_path / "second", "--metrics-port", target.port, status=2)

        config = (ROOT / "deploy/prometheus.yml").read_text().replace("5s", "200ms")
        config, targets = re.subn(r"targets: .*", f'targets: ["{target.netloc}"]', config)
        assert targets == 1
        config = config.replace("/data/runs/gpt2", str(out))
        config = config.partition("    # Leave these two out")[0]  # This run is on loopback.
        (tmp_path / "prometheus.yml").write_text(config)
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = f"127.0.0.1:{free.getsockname()[1]}"
        flags = [f"--config.file={tmp_path}/prometheus.yml", f"--storage.tsdb.path={tmp_path}/tsdb"]

        def query(expression):
            with contextlib.suppress(OSError):
                answer = get(
                    f"http://{address}/api/v1/query?query={urllib.parse.quote(expression)}"
                )
                return json.loads(answer)["data"]["result"]

        with Command(
            PROMETHEUS / "prometheus", *flags, f"--web.listen-address={address}"
        ) as server:
            (info,) = server.wait_for(lambda: query("shardwright_info"), "a scrape")
            assert str(model.folder) in info["metric"]["job_description"]
            (loss,) = query("shardwright_loss")
            scraped = float(loss["value"][1])
            assert min(abs(line["loss"] / scraped - 1) for line in metrics_of(out)) < 1e-14
            assert len(query("shardwright_worker_compute_seconds")) == 2
            for panel in json.loads((ROOT / "deploy/grafana.json").read_text())["panels"]:
                assert query(panel["targets"][0]["expr"].replace("$job", "shardwright")), panel[
                    "title"
                ]


def test_a_given_token_and_tls_guard_the_metrics(model, out):
    token = "a-token-of-our-own"
    with model.start(out, "--metrics-port", 0, "--tls", env={"SHARDWRIGHT_TOKEN": token}) as job:
        url = running(job, out)["metrics_url"]
        trust = ssl.create_default_context(cafile=out / "tls.crt")
        trust.check_hostname = False
        assert url.startswith("https://127.0.0.1:")
        assert "shardwright_step " in get(url, token, trust)
    assert "16 to 256" in model.run(out / "b", status=2, env={"SHARDWRIGHT_TOKEN": "short"})


def test_top_in_a_terminal_marks_the_straggler(out):
    ours, its = pty.openpty()
    fcntl.ioctl(its, termios.TIOCSWINSZ, struct.pack("4H", 12, 110, 0, 0))
    modes = termios.tcgetattr(its)
    screen = pyte.Screen(110, 12)
    stream = pyte.ByteStream(screen)
    flags = ["--global-batch", 3, "--seq", 256, "--devices", 3, "--steps", 10**6, "--out", out]
    with Command(PROGRAM, "train", *SMALL_GPT, *flags) as job:
        slow = running(job, out)["workers"][1]["pid"]
        top = subprocess.Popen([PROGRAM, "top", out], stdin=its, stdout=its, stderr=its)

        def marked():
            os.kill(slow, signal.SIGSTOP)
            select.select([], [], [], 0.1)
            os.kill(slow, signal.SIGCONT)
            while select.select([ours], [], [], 0)[0]:
                stream.feed(os.read(ours, 1 << 16))
            return any(re.match(r"> +1 .* straggler", line) for line in screen.display)

        wait_until(marked, "the straggler's mark")
        assert screen.display[1].startswith("running, at step")
        assert screen.display[4].split()[:3] == ["rank", "host", "step"]
        os.write(ours, b"q")
        assert top.wait(60) == 0
    assert termios.tcgetattr(its) == modes
    assert "\x1b" not in shardwright("top", out)
