import re

from flopledger.ingest.formats import FORMATS

from support import ROOT, only_job, per_gpu, write

FORMATS_PAGE = (ROOT / "docs" / "formats.md").read_text()


def test_every_format_is_documented():
    assert [found.name for found in FORMATS if f"`{found.name}`" not in FORMATS_PAGE] == []


def test_the_event_table_example(tmp_path):
    table = re.search(r"```csv\n(.*?)```", FORMATS_PAGE, re.DOTALL)[1]
    job = only_job(write(tmp_path / "events.csv", table))
    assert per_gpu(job) == {"startup": 60, "productive": 20, "teardown": 10}


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [
        page.name for page in (ROOT / "docs").glob("*.md") if f"docs/{page.name}" not in readme
    ] == []
