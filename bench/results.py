"""What a row measured, and its CSV form."""

import csv
import statistics
from dataclasses import dataclass, field

# Every contender that is not one of these three is a peer.
KANEXT, MATMUL, LINEAR = "kanext", "matmul", "nn.Linear"


def peer_names(names):
    return [name for name in names if name not in (KANEXT, MATMUL, LINEAR)]


@dataclass
class Race:
    """One pass of one row: each contender's seconds per call, a sample per round."""

    samples: dict[str, list[float]]

    def seconds(self, name):
        return statistics.median(self.samples[name])

    def speedup(self, name):
        """How many times faster kanext is than `name`."""
        return self.seconds(name) / self.seconds(KANEXT)

    def unsteady(self, name):
        """Whether most samples were far above the best, as when another process takes a core."""
        return self.seconds(name) > 1.5 * min(self.samples[name])

    @property
    def fastest_peer(self):
        return min(peer_names(self.samples), key=self.seconds, default=None)


@dataclass
class Result:
    name: str
    family: str  # a basis family, "end-to-end" or "memory"
    races: dict[str, Race] = field(default_factory=dict)  # by pass
    peaks: dict[str, int] = field(default_factory=dict)  # bytes, by contender
    kept: dict = field(default_factory=dict)  # bytes saved for backward
    errors: dict[str, float] = field(default_factory=dict)  # distance from kanext's output
    row: object = None  # of bench/rows.py, for a single layer


def write_csv(results, folder):
    timings = [["row", "pass", "contender", "rounds", "median_ms", "min_ms", "max_ms", "error"]]
    peaks = [["row", "contender", "peak_bytes"]]
    for result in results:
        for label, race in result.races.items():
            for name, samples in race.samples.items():
                ms = [f"{1e3 * s:.5g}" for s in (race.seconds(name), min(samples), max(samples))]
                error = f"{result.errors[name]:.1e}" if name in result.errors else ""
                timings.append([result.name, label, name, len(samples), *ms, error])
        peaks += [[result.name, name, size] for name, size in result.peaks.items()]
    for filename, lines in (("timings.csv", timings), ("memory.csv", peaks)):
        with open(folder / filename, "w", newline="") as file:
            csv.writer(file).writerows(lines)
