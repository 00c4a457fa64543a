import pytest

from hosts import Host, Hub
from tokenmill.base import web


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A loopback hub. Remote sources' tests all use it, so that none can reach the real one."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(web, "sleep", lambda _: None)
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    with Host() as cdn, Hub(cdn) as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        yield hub


@pytest.fixture
def host():
    with Host() as host:
        yield host
