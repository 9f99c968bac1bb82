import os
import socket
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spilltop.probes.discovery.endpoint import Endpoint, accepts, find_endpoint, parse_url
from spilltop.probes.readings.sample import Launch


@pytest.mark.parametrize(
    ("text", "endpoint"),
    [
        ("localhost:8080", Endpoint("localhost", 8080)),
        ("http://127.0.0.1:8080/v1/", Endpoint("127.0.0.1", 8080)),
        ("https://LLM.example/team/v1?key=x#y", Endpoint("llm.example", 443, "/team", True)),
        ("[::1]:9931", Endpoint("::1", 9931)),
        ("http://bücher.example", Endpoint("xn--bcher-kva.example", 80)),
    ],
)
def test_a_url_is_read_as_people_write_it(text, endpoint):
    assert parse_url(text) == endpoint


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("ftp://localhost", "must begin with http"),
        ("http://me:hunter2@localhost", "--api-key"),
        ("http://me:hunter2", "malformed"),
        ("http://me:hunter2/x@localhost", "malformed"),
        ("http://localhost:99999", "malformed"),
        ("http://[::1", "malformed"),
        ("http://a..example", "malformed"),
        ("http://", "no host"),
        ("http://localhost/\r\nHeader: x", "no host"),
    ],
)
def test_a_bad_url_is_refused_with_the_cause_and_without_its_password(text, words):
    with pytest.raises(ValueError, match=words) as error:
        parse_url(text)
    assert "hunter2" not in str(error.value)


URL_PIECES = st.sampled_from(["http://", "https://", "localhost", "[::1]", "/v1", *":/@.[]%?#8 é"])


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(st.lists(URL_PIECES | st.text(max_size=2), max_size=8).map("".join))
def test_any_text_is_refused_or_gives_an_endpoint_that_http_can_carry(text):
    try:
        endpoint = parse_url(text)
    except ValueError:
        return
    assert endpoint.authority.isascii()
    assert endpoint.url.isprintable()
    assert " " not in endpoint.authority
    assert 0 < endpoint.port < 65536


def test_loopback_is_known_in_every_spelling():
    here = ["localhost", "llm.localhost.", "127.8.0.1", "::1", "::ffff:127.0.0.1", "0.0.0.0"]
    assert all(Endpoint(host, 1).is_loopback for host in here)
    assert not any(Endpoint(host, 1).is_loopback for host in ("notlocalhost", "192.0.2.1"))


@pytest.mark.parametrize(
    ("bound", "asked", "reached"),
    [
        ("0.0.0.0", "127.0.0.1", True),
        ("::", "127.0.0.1", True),
        ("::1", "localhost", True),
        ("127.0.0.1", "0.0.0.0", True),
        ("0.0.0.0", "::1", False),
        ("127.0.0.1", "127.0.0.2", False),
        ("192.0.2.1", "localhost", False),
    ],
)
def test_a_socket_is_reached_only_at_the_addresses_that_it_is_bound_to(bound, asked, reached):
    assert accepts(bound, asked) == reached


def test_the_endpoint_comes_from_the_processs_own_socket_and_the_flag_picks_among_several():
    with (
        socket.create_server(("127.0.0.1", 0)) as one,
        socket.create_server(("127.0.0.1", 0)) as two,
    ):
        port = max(one.getsockname()[1], two.getsockname()[1])
        launch = Launch(
            "llama.cpp", os.getpid(), flags={"--port": str(port), "--api-prefix": "/a/"}
        )
        assert find_endpoint(launch, ()).url == f"http://127.0.0.1:{port}/a"


def test_another_processs_socket_on_the_expected_port_is_not_taken_for_the_servers():
    with socket.create_server(("127.0.0.1", 0)) as ours:
        port = ours.getsockname()[1]
        with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as silent:
            assert find_endpoint(Launch("llama.cpp", silent.pid), [port]) is None
