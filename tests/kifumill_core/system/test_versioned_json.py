import pytest

from kifumill_core.run.folder import RunFolder
from kifumill_core.run.learner_history import read_learner_history
from kifumill_core.run.reports.collector import read_collector_report
from kifumill_core.run.reports.learner import read_learner_report
from kifumill_core.system.versioned_json import NewerFormatError
from kifumill_core.transport.address import read_notice
from tests.delivery import SAMPLES


@pytest.mark.parametrize(
    ("name", "sample", "read"),
    [
        ("status/collector.json", "collector-report-1.json", read_collector_report),
        ("status/learner.json", "learner-report-1.json", read_learner_report),
        ("status/address.json", "address-1.json", read_notice),
        ("history/learner.jsonl", "learner-history-1.jsonl", read_learner_history),
    ],
)
def test_a_new_field_is_read_past_and_a_new_format_asks_for_an_upgrade(
    tmp_path, name, sample, read
):
    run, text = RunFolder.create(tmp_path), (SAMPLES / sample).read_text()
    (path := tmp_path / name).parent.mkdir(exist_ok=True)
    path.write_text(text)
    assert (expected := read(run))
    path.write_text(text.replace('"format":1', '"format":1,"later":[2]'))
    assert read(run) == expected
    path.write_text(text.replace('"format":1', '"format":2'))
    with pytest.raises(NewerFormatError, match=f"{name} has format 2: upgrade kifumill"):
        read(run)
    path.write_text(text[:20])
    assert not read(run)
