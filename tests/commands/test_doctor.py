import flopledger_sdk
from flopledger.app import reporting
from flopledger.app.doctor import SOURCES, check_sources
from flopledger.core.options import Options
from flopledger.ingest.formats import FORMATS
from flopledger.ingest.importer import import_paths

SIDE_FILES = {"bytedance_meta", "mlperf_system", "mlperf_scaling", "model_config", "job_stderr"}


def test_every_format_belongs_to_a_source():
    known = {name for source in SOURCES for name in source.formats}
    assert {found.name for found in FORMATS} - known == SIDE_FILES


def test_a_trainer_with_the_sdk_is_not_told_that_its_logs_are_missing(tmp_path, monkeypatch):
    monkeypatch.setenv("OTEL_LOGS_EXPORTER", "none")
    monkeypatch.delenv("FLOPLEDGER_ENDPOINT", raising=False)
    monkeypatch.setenv("FLOPLEDGER_DIR", str(tmp_path))
    with flopledger_sdk.Run("small") as trainer, trainer.step(1, tokens=8):
        pass
    with reporting.temporary_store() as store:
        import_paths(store, [tmp_path], Options())
        sources = check_sources(store)["sources"]
    assert {one["name"]: one["status"] for one in sources} == {
        "trainer SDK": "imported",
        **dict.fromkeys(
            ("job events", "GPU metrics", "collectives", "hang dumps", "kernel log"), "missing"
        ),
    }
