"""Where a checkpoint goes, and who may read it there."""

import os
import stat
from pathlib import Path

import numpy as np
import pytest

from fastops.checkpoint import load, save
from fastops.monitor import Profile, RunLog


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    umask = os.umask(0o022)
    yield tmp_path / "home"
    os.umask(umask)


def mode_of(path):
    return stat.S_IMODE(os.stat(path).st_mode)


@pytest.mark.parametrize("kind", [str, Path])
def test_a_tilde_is_the_home_folder(home, kind):
    save(kind("~/runs/a.npz"), step=4)
    with RunLog(kind("~/runs")):
        pass
    assert load(home / "runs" / "a.npz") == load(kind("~/runs/a.npz")) == 4
    assert (home / "runs" / "log.jsonl").exists() and os.listdir() == ["home"]


def test_a_trace_goes_there_too(home):
    home.mkdir()
    with Profile("cpu") as profile:
        pass
    profile.export_chrome_trace("~/trace.json")
    assert (home / "trace.json").stat().st_size > 0


def test_a_name_that_only_starts_with_a_tilde_stays():
    save("~draft.npz", step=1)
    assert os.listdir() == ["~draft.npz"] and load("~draft.npz") == 1


def test_one_in_a_folder_named_tilde_is_found_until_home_has_one():
    save("./~/a.npz", step=1)
    assert load("~/a.npz") == 1
    save("~/a.npz", step=2)
    assert (load("~/a.npz"), load("./~/a.npz")) == (2, 1)


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o664, 0o400], ids=oct)
def test_a_save_keeps_the_mode_and_is_private_meanwhile(monkeypatch, mode):
    save("a.npz", step=1)
    assert mode_of("a.npz") == 0o644
    os.chmod("a.npz", mode)
    os.utime("a.npz", (0, 0))
    meanwhile, write = set(), np.lib.format.write_array

    def watch(*args, **options):
        meanwhile.update(map(mode_of, Path().glob(".*.partial")))
        write(*args, **options)

    monkeypatch.setattr(np.lib.format, "write_array", watch)
    save("a.npz", step=2)
    assert (load("a.npz"), mode_of("a.npz"), meanwhile) == (2, mode, {0o600}) and os.path.getmtime("a.npz") > 0


@pytest.mark.parametrize("may_choose", [True, False])
def test_a_group_keeps_its_access_and_no_other_gains_it(monkeypatch, may_choose):
    groups = {os.getegid() + 1} if os.geteuid() == 0 else set(os.getgroups()) - {os.getegid()}
    if not groups:
        pytest.skip("this user has only one group")
    save("a.npz", step=1)
    os.chown("a.npz", -1, group := groups.pop())
    os.chmod("a.npz", 0o640)
    if not may_choose:
        monkeypatch.setattr(os, "chown", lambda *_: None)
    save("a.npz", step=2)
    assert (os.stat("a.npz").st_gid, mode_of("a.npz")) == ((group, 0o640) if may_choose else (os.getegid(), 0o600))
