import fcntl
import subprocess
import sys

import pytest

from cl_sweep.errors import UserError
from cl_sweep.store.locks import exclusive, is_held

TRY = "import fcntl, sys; fcntl.lockf(open(sys.argv[1], 'a'), fcntl.LOCK_EX | fcntl.LOCK_NB)"


def another_process_can_take(path):
    return subprocess.run([sys.executable, "-c", TRY, path], capture_output=True).returncode == 0


def test_a_lock_works_where_flock_is_refused_and_survives_a_look_at_it(tmp_path, monkeypatch):
    def as_on_cray_dvs(*arguments):
        raise OSError(524, "Unknown error 524")

    monkeypatch.setattr(fcntl, "flock", as_on_cray_dvs)
    path = tmp_path / "lock"
    with exclusive(path, 0, "taken"):
        assert is_held(path)
        with pytest.raises(UserError, match="taken"), exclusive(path, 0, "taken"):
            pass
        assert not another_process_can_take(path)
    assert another_process_can_take(path) and not is_held(path)
