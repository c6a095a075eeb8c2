"""Each reason why a model cannot be fetched has its own message. The hub is a mock, inside this process."""

import huggingface_hub
import pytest
import transformers
from huggingface_hub.utils import _http

import common

httpx = getattr(_http, "httpx2", None) or _http.httpx


def offline(request):
    raise httpx.ConnectError("no route", request=request)


@pytest.mark.parametrize(
    "fetch", [transformers.AutoConfig.from_pretrained, huggingface_hub.snapshot_download], ids=["transformers", "hub"]
)
@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        (lambda _: httpx.Response(403, headers={"X-Error-Code": "GatedRepo"}), "is gated"),
        (lambda _: httpx.Response(404, headers={"X-Error-Code": "RepoNotFound"}), "no such folder or hub model"),
        (lambda _: httpx.Response(429), "limiting downloads"),
        (offline, "cannot be reached"),
    ],
    ids=["gated", "misspelt", "limited", "offline"],
)
def test_the_reason_is_named(fetch, answer, reason, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(_http, "_GLOBAL_CLIENT", None)
    monkeypatch.setattr(_http, "_GLOBAL_CLIENT_FACTORY", lambda: httpx.Client(transport=httpx.MockTransport(answer)))
    monkeypatch.setattr("time.sleep", lambda _: None)
    with pytest.raises(common.UserError, match=f"^some/model: .*{reason}"), common.download_errors("some/model"):
        fetch("some/model", cache_dir="hub")


def test_a_bug_is_not_blamed_on_the_hub():
    with pytest.raises(KeyError), common.download_errors("some/model"):
        raise KeyError("width")
