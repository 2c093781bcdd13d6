import subprocess
import sys
from pathlib import Path

from harness import last_checkpoint


def test_a_job_that_the_first_release_queued_runs_after_a_requeue(tmp_path):
    """The pickle is of a job with `epochs=3` and the run folder `run`. It holds its config's text."""
    script = "import pickle, sys; job = pickle.load(sys.stdin.buffer); sys.exit(pickle.loads(pickle.dumps(job))())"
    job = Path(__file__).with_name("queued_job.pkl").read_bytes()
    subprocess.run([sys.executable, "-c", script], input=job, cwd=tmp_path, check=True)
    assert last_checkpoint(tmp_path / "run")["step"] == 3
