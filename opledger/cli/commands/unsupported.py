"""The options of torchrun that `opledger run` lacks, and what to do instead."""

from typing import Any

from typer.core import TyperCommand

from opledger.errors import UsageError

_INSTEAD = {
    "--log-dir --redirects -r --tee -t --local-ranks-filter --logs-specs --event-log-handler "
    "--duplicate-stdout-filters --duplicate-stderr-filters": (
        "The ranks write to this command's own output, so pipe that: `2>&1 | tee run.log`."
    ),
    "--no-python": "Only Python is recorded. Name the Python script, or a module after -m.",
    "--rdzv-conf": "To wait longer for machines, give --join-timeout.",
    "--local-addr": "For rank 0's address, give --master-addr.",
    "--numa-binding": "To bind a rank to cores, call os.sched_setaffinity in the script.",
    "--virtual-local-rank": "Choose each rank's GPU by LOCAL_RANK.",
    "--signals-to-handle --shutdown-timeout": (
        "SIGINT, SIGTERM, SIGHUP and SIGQUIT are passed on, and ranks get 30 seconds to save."
    ),
    "--monitor-interval --start-method --run-path --role": "Leave it out.",
}


class LikeTorchrun(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except Exception as error:  # Typer does not export its error for an unknown option.
            given = getattr(error, "option_name", "")
            for names, advice in _INSTEAD.items():
                if given.replace("_", "-") in names.split():
                    raise UsageError(f"opledger run lacks torchrun's {given}. {advice}") from error
            raise
