from pathlib import Path

import pytest

from inde.artifacts.errors import IndeError
from inde.server.api.listen import bind_api
from inde.server.settings import FitSettings, ServeSettings, load_settings


def test_the_command_line_beats_the_environment_which_beats_the_config(tmp_path, monkeypatch):
    config = tmp_path / "inde.toml"
    config.write_bytes(b'\xef\xbb\xbfport = 1\r\nmetrics-port = 1\r\naction = "shadow"\r\nridge = 5\r\n')
    for name, value in {"CONFIG": str(config), "PORT": "2", "METRICS_PORT": "2", "CORPUS": "a b"}.items():
        monkeypatch.setenv(f"INDE_{name}", value)
    serve, fit = load_settings(ServeSettings, {"port": "3"}), load_settings(FitSettings, {"model": "m"})
    assert (serve.port, serve.metrics_port, serve.action) == (3, 2, "shadow")
    assert (fit.ridge, fit.corpus) == (5, [Path("a b")])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("treshold = 0.3", "unknown key, 'treshold'"),
        ("threshold = nan", "threshold: .*finite"),
        ("threshold = 50", "threshold"),
        ("port = ", "can't be read"),
    ],
)
def test_a_bad_config_is_an_error(tmp_path, text, message):
    (tmp_path / "inde.toml").write_text(text)
    with pytest.raises(IndeError, match=message):
        load_settings(ServeSettings, {"config": tmp_path / "inde.toml"})


def test_steering_cannot_be_turned_round():
    with pytest.raises(IndeError, match="alpha"):
        load_settings(FitSettings, {"model": "m", "corpus": ["c"], "alpha": "-1"})


@pytest.fixture
def asked(monkeypatch):
    """The addresses that were asked for; none is really bound."""
    addresses = []
    monkeypatch.setattr("socket.socket.bind", lambda self, address: addresses.append(address))
    return addresses


@pytest.mark.parametrize("key", ["", " "])
def test_another_address_needs_a_key(monkeypatch, asked, key):
    monkeypatch.setenv("INDE_API_KEY", key)
    with pytest.raises(IndeError, match=r"(?i)api.key"):
        bind_api(load_settings(ServeSettings, {"host": "0.0.0.0", "port": "0"}))


@pytest.mark.parametrize("given", [{"api_key": "k"}, {"allow_no_key": True}])
def test_a_key_or_a_waiver_allows_another_address(asked, given):
    bind_api(ServeSettings(host="0.0.0.0", port=0, **given)).close()
    assert asked == [("0.0.0.0", 0)]


def test_the_default_is_loopback_and_a_taken_port_is_named():
    with bind_api(ServeSettings(port=0)) as first:
        first.listen()
        host, port = first.getsockname()
        assert host == "127.0.0.1"
        with pytest.raises(IndeError, match=f"{port}.*--port"):
            bind_api(ServeSettings(port=port))
