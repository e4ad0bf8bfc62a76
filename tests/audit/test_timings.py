import csv
import os
from pathlib import Path

import pytest

from partywall.audit.output import as_json
from partywall.audit.timings import analyse, read_timings
from partywall.core.errors import SetupError


@pytest.fixture
def saved(tmp_path):
    def save(content):
        path = tmp_path / "timings.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


@pytest.mark.skipif("AUDIT_DATA" not in os.environ, reason="AUDIT_DATA is not set; see docs/audit.md")
def test_the_published_results_are_reproduced():
    folder = Path(os.environ["AUDIT_DATA"])
    rows = list(csv.DictReader((folder / "audit-expected.csv").read_text().splitlines()))
    assert len(rows) == 100
    for row in rows:
        result = as_json(analyse(folder / "audit-timings" / row["file"]))
        assert result["d"] == pytest.approx(float(row["d"]), rel=1e-6, abs=0), row["file"]
        assert result["p_value"] == pytest.approx(float(row["p_value"]), rel=1e-6, abs=0), row["file"]
        assert (result["verdict"] == "leak") == (float(row["p_value"]) < 1e-8)


@pytest.mark.parametrize(
    ("samples", "hit_offset", "verdict"),
    [
        (15, 0, "leak"),
        (14, 0, "inconclusive"),
        (71, 100, "inconclusive"),
        (72, 100, "no-leak-found"),
        (72, 200, "no-leak-found"),
    ],
)
def test_only_enough_faster_hits_are_a_leak(saved, samples, hit_offset, verdict):
    rows = "".join(f"hit,{hit_offset + i}\nmiss,{100 + i}\n" for i in range(samples))
    assert analyse(saved("arm,seconds\n" + rows)).verdict == verdict


def test_the_smaller_arm_decides_and_the_fix_names_the_samples_needed(saved):
    [check] = analyse(saved("arm,seconds\n" + "hit,1\n" * 20 + "miss,1\n" * 250)).checks
    assert check.finding.status == "inconclusive"
    assert "at least 74 samples" in check.finding.fix


@pytest.mark.parametrize(
    "content",
    [
        "arm,seconds\nhit,0.25\nmiss,1.5",
        "\ufeffArm,Seconds\r\nHIT,0.25\r\n\r\nMiss,1.5\r\n,\r\n",
        "sep=;\narm;seconds\nhit;0,25\nmiss;1,5\n",
        'Timings, May\n\n"arm", "seconds"\n"hit", "0,25"\n miss , 1.5 \n',
        "n\tseconds\tarm\t\n1\t2.5E-01\thit\t\n2\t1.5\tmiss\t\n".encode("utf-16"),
        "arm,seconds\nhit,.25\n# second run\narm,seconds\nmiss,1.50\n",
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(saved, content):
    assert read_timings(saved(content)) == ([0.25], [1.5])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no header"),
        ("arm,ms\nhit,250\n", "no header"),
        ("arm,seconds\nhit,0.25\n", "no row whose arm is miss"),
        ("arm,seconds\nhit,0.25\nwarm,1\n", "line 3: the arm is 'warm'"),
        ("arm,seconds\nhit,0,25\n", "line 2: more cells"),
        *(
            (f"arm,seconds\nhit,{bad}\n", "line 2: .* not a time")
            for bad in ("", "nan", "-1", "1e999", "9ms")
        ),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(saved, content, message):
    with pytest.raises(SetupError, match=message):
        read_timings(saved(content))
