"""The project's speed and memory targets. A miss is marked in the report and fails no test."""

from bench.results import KANEXT, LINEAR, MATMUL

ROW_SPEEDUP = 2.0
PAPER_CONVOLUTION_SPEEDUP = 8.0
END_TO_END_SPEEDUP = 3.0
MEAN_SPEEDUPS = {"bspline": 4.0, "convolution": 4.0}
GPU_FLOAT32_SPEEDUP = 3.0
GPU_MEAN_SPEEDUP = 4.0  # of the float32 rows
GPU_SMALL_CALL_RATIO = 1.5  # to nn.Linear
MEMORY_RATIOS = {"memory": 1.5, "convolution-memory": 2.0}
ACTIVATION_RATIO = 10
PYKAN_SPEEDUPS = {"fit": 5.0, "symbolic": 10.0}
GRID_UPDATE_BYTES = 1e9
TOOL_FAMILIES = (*PYKAN_SPEEDUPS, "grid-memory")


def race_missed(result, race, device):
    if result.family == "end-to-end":
        return race.speedup("efficient-kan") < END_TO_END_SPEEDUP
    if device.type == "cuda" and result.row is not None:
        return _gpu_race_missed(result.row, race)
    target = PAPER_CONVOLUTION_SPEEDUP if result.name.endswith("-paper") else ROW_SPEEDUP
    if race.fastest_peer is None or race.speedup(race.fastest_peer) >= target:
        return False
    if result.family in ("convolution", "model", "derivatives", "import"):
        return True
    # A dense product cannot be halved, so coming close to it counts too.
    return result.family == "bspline" or race.seconds(KANEXT) > 1.1 * race.seconds(MATMUL)


def is_large_float32(row):
    is_linear = row is not None and row.family != "convolution"
    return (
        is_linear
        and row.batch >= 4096
        and row.dtype.itemsize == 4
        and not (row.tf32 or row.autocast)
    )


def _gpu_race_missed(row, race):
    if row.family != "convolution" and row.batch < 4096:
        return race.seconds(KANEXT) > GPU_SMALL_CALL_RATIO * race.seconds(LINEAR)
    target = GPU_FLOAT32_SPEEDUP if is_large_float32(row) else ROW_SPEEDUP
    return race.fastest_peer is not None and race.speedup(race.fastest_peer) < target


def mean_missed(family, speedup, device):
    targets = {"float32": GPU_MEAN_SPEEDUP} if device.type == "cuda" else MEAN_SPEEDUPS
    return speedup < targets.get(family, 0)


def memory_missed(result):
    limit = MEMORY_RATIOS.get(result.family)
    return limit is not None and result.peaks[KANEXT] > limit * result.peaks[LINEAR]


def tool_missed(result):
    if result.family == "grid-memory":
        return result.peaks[KANEXT] > GRID_UPDATE_BYTES
    slow = result.races["call"].speedup("pykan") < PYKAN_SPEEDUPS[result.family]
    return slow or result.errors[KANEXT] > 1.01 * result.errors["pykan"]  # the same to within 1%
