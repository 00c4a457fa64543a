"""HTTP for listings and downloads: retries as the server asks, and keeps tokens private."""

import os
import re
import time
from collections.abc import Callable, Mapping
from time import sleep
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import urlsplit

from tokenmill.base.errors import Interrupted, TokenmillError, notice

if TYPE_CHECKING:
    from requests import Response, Session

T = TypeVar("T")
ATTEMPTS = 6
TIMEOUT_SECONDS = 60
PASSING_FAULTS = {408, 429, 500, 502, 503, 504, *range(520, 525)}  # The last are Cloudflare's.
CERTIFICATES = ("REQUESTS_CA_BUNDLE", "SSL_CERT_FILE")
HUB_ADVICE = {
    "GatedRepo": "The data set is gated: accept its terms on the hub and set HF_TOKEN.",
    "RepoNotFound": "There is no such repository: check its name, or set HF_TOKEN if private.",
    "EntryNotFound": "The repository has no such file or folder: check `files`.",
    "RevisionNotFound": "There is no such revision: check `revision`.",
}


class Transient(Interrupted):
    """Worth another attempt."""

    def __init__(self, message: str, wait: float | None = None) -> None:
        super().__init__(message)
        self.wait = wait


class Refused(TokenmillError):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


def is_url(text: str) -> bool:
    return re.match(r"[a-z][a-z0-9+]*://", text, re.IGNORECASE) is not None


def is_http(url: str) -> bool:
    return url.lower().startswith(("http://", "https://"))


def redact(text: str) -> str:
    """Cut passwords and signed queries out of any URLs in `text`."""
    text = re.sub(r"(?<=://)[^/\s]*@", "", text)
    return re.sub(r"(https?://[^\s?]*)\?[^\s'\"]*", r"\1", text)


def has_secret(text: str) -> bool:
    """Whether any URL in `text` has a password, or a query, which may be a signature."""
    return re.search(r'://[^/\s"]*@|://[^\s"?]*\?', text) is not None


def hub_endpoint() -> str:
    return os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/")


def share_certificates() -> None:
    """requests reads one of these variables and the hub's client the other. Either serves both."""
    if bundle := next(filter(None, map(os.environ.get, CERTIFICATES)), None):
        for name in CERTIFICATES[: 2 if os.path.isfile(bundle) else 1]:
            os.environ[name] = os.environ.get(name) or bundle


def new_session() -> "Session":
    import requests

    class TokenSession(requests.Session):
        """requests would put a login from .netrc, even its `default` one, in a token's place."""

        def prepare_request(self, request: Any) -> Any:
            if is_hub(request.url) and "Authorization" in request.headers:
                request.auth = lambda prepared: prepared
            return super().prepare_request(request)

        def rebuild_auth(self, request: Any, response: Any) -> None:
            if not response.request.headers.get("Authorization", "").startswith("Bearer "):
                super().rebuild_auth(request, response)  # type: ignore[no-untyped-call]
            elif self.should_strip_auth(response.request.url, request.url):  # type: ignore[no-untyped-call]
                request.headers.pop("Authorization", None)

    share_certificates()
    session = TokenSession()
    # If the server compressed a reply, its size and ranges would not be the file's.
    session.headers["Accept-Encoding"] = "identity"
    return session


def is_hub(url: str) -> bool:
    return urlsplit(url)[:2] == urlsplit(hub_endpoint())[:2]


def _hub_headers(url: str) -> dict[str, str]:
    if not is_hub(url):
        return {}
    from huggingface_hub import constants, get_token

    if constants.HF_HUB_OFFLINE:
        raise TokenmillError(f"{redact(url)} is needed, but HF_HUB_OFFLINE is set. Unset it.")
    token = None if constants.HF_HUB_DISABLE_IMPLICIT_TOKEN else get_token()
    # requests drops this header when a redirect leaves the host.
    return {"Authorization": f"Bearer {token}"} if token else {}


def _asked_wait(status: int, headers: Mapping[str, str]) -> float | None:
    from email.utils import parsedate_to_datetime

    # The hub states its quota on every reply, but only a 429 means that it has run out.
    reset = re.search(r"\bt=(\d+)", headers.get("RateLimit", ""))
    if reset and status == 429:
        return float(reset[1])
    value = headers.get("Retry-After", "")  # Seconds, or a date.
    try:
        if value.isdigit():
            return float(value)
        return max(0.0, parsedate_to_datetime(value).timestamp() - time.time())
    except ValueError:
        return None


def send(
    session: "Session",
    method: str,
    url: str,
    headers: dict[str, str] | None = None,
    stream: bool = False,
    follow: bool = True,
) -> "Response":
    """One attempt. The library's own messages are left out, since they quote whole URLs."""
    import requests

    try:
        response = session.request(
            method,
            url,
            headers=_hub_headers(url) | (headers or {}),
            stream=stream,
            allow_redirects=follow,
            timeout=TIMEOUT_SECONDS,
        )
    except (
        requests.ConnectionError,
        requests.Timeout,
        requests.exceptions.ChunkedEncodingError,
    ) as error:
        raise unreached(url, error) from None
    except requests.RequestException as error:
        raise TokenmillError(f"{redact(url)}: {type(error).__name__}. Check the URL.") from None
    if response.status_code < 400:
        return response
    response.close()
    raise failure(url, response.status_code, response.headers)


def failure(url: str, status: int, headers: Mapping[str, str]) -> TokenmillError:
    if status in PASSING_FAULTS:
        return Transient(f"{redact(url)}: HTTP {status}", _asked_wait(status, headers))
    advice = HUB_ADVICE.get(headers.get("X-Error-Code", ""))
    if advice is None and status in (401, 403):
        advice = "Check the name, and your access (HF_TOKEN for the hub)."
    advice = advice or "Check the URL, or list the file under `skip` if it is gone for good."
    return Refused(f"{redact(url)}: HTTP {status}. {advice}", status)


def unreached(url: str, error: Exception) -> TokenmillError:
    if "CERTIFICATE_VERIFY_FAILED" not in str(error):
        return Transient(f"{redact(url)}: the host cannot be reached")
    return TokenmillError(
        f"{redact(url)}: its certificate is not trusted. If your site inspects traffic, point "
        "REQUESTS_CA_BUNDLE or SSL_CERT_FILE at the site's certificates."
    )


def with_retries(attempt: Callable[[], T]) -> T:
    from tenacity import RetryCallState, Retrying, retry_if_exception_type, stop_after_attempt

    def wait(state: RetryCallState) -> float:
        error = state.outcome and state.outcome.exception()
        assert isinstance(error, Transient)
        seconds = 2.0 ** (state.attempt_number - 2) if error.wait is None else error.wait
        if state.attempt_number < ATTEMPTS:
            notice(f"{error}; trying again in {seconds:.1f} s")
        return seconds

    retry = retry_if_exception_type(Transient)
    try:
        return Retrying(sleep, stop_after_attempt(ATTEMPTS), wait, retry, reraise=True)(attempt)
    except Transient as error:
        raise TokenmillError(
            f"{error}, {ATTEMPTS} times. Check the network or set a `mirror`, then run the same "
            "command again: it resumes."
        ) from None


def request(method: str, url: str, follow: bool = True) -> "Response":
    with new_session() as session:
        return with_retries(lambda: send(session, method, url, follow=follow))


def stated_size(response: "Response") -> int | None:
    length = response.headers.get("Content-Length", "")
    return int(length) if length.isdigit() else None


def validator(response: "Response") -> str | None:
    """What tells this version of a file from the next, in a form that If-Range accepts."""
    etag = response.headers.get("ETag", "")
    return etag if etag and not etag.startswith("W/") else response.headers.get("Last-Modified")
