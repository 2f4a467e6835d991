"""The process that holds the embedded Ray. It is run by its path, and imports nothing of ours."""

import os
import shutil
import signal
import sys


def _serve() -> None:
    # A scheduler may signal every process of a job. All that Ray starts inherits this mask.
    signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGTERM, signal.SIGHUP))
    private = os.environ["HOME"]
    announce = os.dup(1)
    os.dup2(2, 1)
    import ray

    try:
        ray.init(
            address="local",
            include_dashboard=False,
            num_cpus=0,
            object_store_memory=256 << 20,
            log_to_driver=False,
            _temp_dir=private,
        )
        os.write(announce, f"{ray.get_runtime_context().gcs_address}\n".encode())
    except Exception as error:
        print(f"{type(error).__name__}: {error}", flush=True)
    os.close(announce)
    sys.stdin.read()
    # `ray.shutdown` would wait a second for each process to act on a SIGTERM that it cannot get.
    if node := ray._private.worker._global_node:
        node.kill_all_processes(check_alive=False, allow_graceful=False, wait=True)
    shutil.rmtree(private, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    _serve()
