import time

import pytest

from tests.sanitize.watchdog import STEP, run_logged

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("script", "status", "attempts"),
    [
        ("for i in $(seq 15); do echo $i; sleep 0.1; done; exit 3", 3, 1),
        ("[ $(wc -l < $0) = 2 ] || sleep 60", 0, 2),
        ("sleep 60", None, 3),
    ],
    ids=["slow", "stalls once", "always stalls"],
)
def test_only_a_silent_command_starts_again(tmp_path, script, status, attempts):
    starts = tmp_path / "starts"
    assert run_logged(["sh", "-c", f"echo >> $0; {script}", starts], tmp_path / "log", None, patience=1) == status
    assert len(starts.read_text()) == attempts


def test_it_goes_on_from_the_step_that_stalled(tmp_path):
    stall_once = "[ -e $0$i ] || { touch $0$i; echo cut short; sleep 60; }"
    script = f"for i in $(seq $1 3); do echo '{STEP}'$i; {stall_once}; echo done; done"
    assert run_logged(["sh", "-c", script, tmp_path / "seen"], tmp_path / "log", None, patience=0.5, attempts=2) == 0
    assert (tmp_path / "log").read_text() == "".join(f"{STEP}{i}\ndone\n" for i in range(4))


def test_a_stalled_command_s_children_end_with_it(tmp_path):
    late = tmp_path / "late"
    run_logged(["sh", "-c", "(sleep 2; touch $0) & wait", late], tmp_path / "log", None, patience=0.2, attempts=1)
    time.sleep(2.5)
    assert not late.exists()
