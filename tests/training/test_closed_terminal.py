import subprocess
import sys

import pytest

from cnaps import CNAPs

SCRIPT = """
import multiprocessing, os, signal, sys, time
from cnaps import CNAPs
from cnaps.training import Callback, Recipe, train
from episodes import Episodes, open_dataset

class HangUp(Callback):
    def on_step(self, run, entry):
        if run.step == 2:
            os.killpg(0, signal.SIGHUP)
            time.sleep(0.5)

if __name__ == "__main__":
    multiprocessing.set_start_method("spawn")
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    tasks = Episodes(open_dataset(sys.argv[1], "train"), 2, 1, 1, image_size=24)
    try:
        train(CNAPs.load("start"), tasks, "run", Recipe(steps=9), workers=1, callbacks=[HangUp()])
    except KeyboardInterrupt as stop:
        print(stop)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="has no SIGHUP")
def test_a_closed_terminal_saves_a_run_with_spawned_workers(new_model, birds, tmp_path):
    new_model().save(tmp_path / "start")
    (tmp_path / "hang_up.py").write_text(SCRIPT)
    options = {"capture_output": True, "text": True, "start_new_session": True, "timeout": 200}
    done = subprocess.run([sys.executable, "hang_up.py", birds], cwd=tmp_path, check=False, **options)
    assert "saved at step 2" in done.stdout, done.stderr
    assert CNAPs.load(tmp_path / "run").trained_on["step"] == 2
