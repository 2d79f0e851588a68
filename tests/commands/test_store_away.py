"""A page whose store does not answer."""

import socket

from streamlit.testing.v1 import AppTest


def front_page(port):
    from flopledger.app.service.dashboard import _site
    from flopledger.dashboards.pages.navigation import show

    show(_site({"sql_url": f"http://127.0.0.1:{port}", "sql_token": "s3cret", "label": None}))


def test_it_gives_a_sentence_and_no_traceback():
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        page = AppTest.from_function(front_page, args=[refusing.getsockname()[1]]).run(timeout=60)
    shown = " ".join(element.proto.body for element in page.get("html"))
    assert not page.exception
    assert "The store gave no answer; try again shortly." in shown
    assert "s3cret" not in shown
