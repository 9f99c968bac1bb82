import socket
import struct

import httpx
import pytest

from spilltop.cli import main
from spilltop.commands.export import address, serve
from spilltop.output.metrics import FrameCollector
from tests.support.full_frame import full_frame


@pytest.mark.parametrize(
    ("text", "host"),
    [("9742", "127.0.0.1"), ("0.0.0.0:9742", "0.0.0.0"), ("[::]:9742", "::"), ("rig:9742", "rig")],
)
def test_an_address_is_loopback_unless_it_names_a_host(text, host):
    assert address(text) == (host, 9742)


@pytest.mark.parametrize("text", ["", ":9742", "::1:9742", "rig", "rig:65536", "http://rig:1"])
def test_a_bad_address_is_refused_with_examples(text, capsys):
    assert main(["export", "--listen", text]) == 2
    assert "such as 9742, 0.0.0.0:9742 or [::1]:9742" in capsys.readouterr().err


def test_a_taken_port_gets_one_line_and_leaves_no_recording(tmp_path, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert main(["export", "--listen", str(port), "--record", str(tmp_path / "run")]) == 2
    assert capsys.readouterr().err == (
        f"spilltop: cannot listen on 127.0.0.1:{port}: the port is taken; "
        "choose another with --listen\n"
    )
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
def test_it_serves_the_last_frame_and_shrugs_off_a_reset(host, capsys):
    if host == "::1":
        try:
            socket.create_server((host, 0), family=socket.AF_INET6).close()
        except OSError:
            pytest.skip("this machine has no IPv6 loopback")
    collector = FrameCollector(stale_after_s=60)
    collector.publish(full_frame())
    with serve(collector, host, 0) as url:
        with socket.create_connection((host, httpx.URL(url).port)) as rude:
            rude.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        assert "spilltop_servers 1.0" in httpx.get(url, trust_env=False).text
    assert capsys.readouterr().err == ""
