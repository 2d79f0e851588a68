"""One HTTP request, and errors that say what to do about it."""

from typing import Any

import requests

from flopledger.ingest.agent.state import AgentError


def ask(method: str, url: str, token: str | None, what: str, **more: Any) -> requests.Response:
    """No error repeats the address, which can hold a password."""
    headers = more.pop("headers", {}) | ({"Authorization": f"Bearer {token}"} if token else {})
    try:
        return requests.request(
            method, url, headers=headers, timeout=(5, 60), allow_redirects=False, **more
        )
    except requests.exceptions.SSLError:
        cause = "its certificate is not trusted, or it has no TLS; see REQUESTS_CA_BUNDLE"
    except requests.Timeout:
        cause = "it did not answer in time"
    except requests.ConnectionError:
        cause = "no connection could be made"
    except (OSError, ValueError) as error:
        cause = f"its address or token is not usable ({type(error).__name__})"
    raise AgentError(f"cannot reach {what}: {cause}")


def refusal(response: requests.Response, what: str, token_name: str) -> AgentError:
    remedy = f"; check {token_name}" if response.status_code in (401, 403) else ""
    return AgentError(f"{what} answered {response.status_code} {response.reason}{remedy}")
