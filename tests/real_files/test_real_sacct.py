from collections import Counter

import pytest

from support import DATA, expected, needs_data, report

pytestmark = needs_data
SACCT = DATA / "jobs" / "sacct"


def test_1024_gpus_with_a_record_over_two_lines():
    jobs = report(SACCT / "meta-1024gpu-multiline.txt")["jobs"]
    assert round(sum(job["gpu_hours"] for job in jobs), 1) == 28_795.7


@pytest.mark.parametrize(
    "name",
    [
        *("aalto-2019-cpu", "meta-1024gpu-multiline", "meta-arrays-midnight", "meta-invalid-utf8"),
        *("meta-running-steps-only", "uio-2025-noheader"),
    ],
)
def test_parsable_files(name):
    facts = expected("jobs")[f"sacct/{name}.txt"]
    columns = ["--columns", facts["columns_no_header"]] if "columns_no_header" in facts else []
    document = report(SACCT / f"{name}.txt", *columns)
    assert (document["inputs"][0]["records"], document["inputs"][0]["skipped"]) == (
        facts["records"],
        0,
    )
    assert Counter(job["state"] for job in document["jobs"]) == facts["states"]
    gpu_hours = sum(job["gpu_hours"] or 0 for job in document["jobs"])
    assert gpu_hours == pytest.approx(facts["gpu_hours"] or 0, abs=1e-3)


def test_pipes_in_several_fields_are_repaired():
    (read,) = report(SACCT / "ub-pipes-in-fields.txt")["inputs"]
    assert (read["records"], read["skipped"]) == (7, 0)
