"""Times a transformer's feed-forward block on 128 rows, beside each of its two products alone."""

from experiments.harness.bench import Bench
from experiments.harness.command import new_parser, report, run_rows
from experiments.harness.units import duration
from experiments.harness.verdicts import Verdict
from experiments.works.layers import FeedForward


def main() -> None:
    options, bench, verdicts = new_parser("feed_forward", __doc__).parse_args(), Bench(), []
    runs, failed = run_rows(map(FeedForward, ("block", "up", "down")), bench.measure)
    if not failed:
        block, alone = runs[0].server_seconds, sum(run.server_seconds for run in runs[1:])
        ours, theirs = f"{duration(block)}, {block / alone:.1f} times as long", f"{duration(alone)} (its two products)"
        verdicts.append(Verdict("The block, server", ours, theirs, None))
    report("feed_forward", options.output, bench, verdicts, failed)
