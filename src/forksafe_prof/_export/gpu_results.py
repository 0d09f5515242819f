"""What a process's records say of its GPU capture: its devices, and what is missing."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from forksafe_prof._base.fields import Fields
from forksafe_prof._base.units import MS_NS, format_duration
from forksafe_prof._spool import gpu_reasons
from forksafe_prof._spool.collector_states import OK

_LATE_NS = 100 * MS_NS
_UNSAVED = (
    "its latest GPU activity, usually under 100 ms of it, was lost in CUPTI's memory: "
    "it was killed or terminated, or called os._exit or exec"
)
_VERSIONS = {"cupti_version": "gpu.cupti_version", "cuda_driver_version": "gpu.driver_version"}


@dataclass
class GpuResult:
    state: str = ""  # for `collectors`
    reasons: list[str] = field(default_factory=list)
    dropped: int = 0
    devices: dict[int, dict[str, object]] = field(default_factory=dict)
    uuids: dict[str, str] = field(default_factory=dict)  # by this process's number for each device
    versions: dict[str, int] = field(default_factory=dict)


def describe_gpu(fields: Fields) -> GpuResult:
    def number(name: str) -> int:
        return int(fields[name]) if fields.get(name, "").isdecimal() else 0

    result = GpuResult(fields.get("collector.gpu", ""))
    if result.state == OK and fields.get("gpu.unsaved"):
        result.state = _UNSAVED
    if result.state not in ("", OK, *gpu_reasons.NOTHING_TO_RECORD):
        result.reasons.append(f"GPU: {result.state}")
    if number("gpu.late_ns") > _LATE_NS:
        result.reasons.append(f"GPU: CUPTI started {format_duration(number('gpu.late_ns'))} after it joined")
    if dropped := number("gpu.dropped"):
        result.reasons.append(f"GPU: CUPTI dropped {dropped} records")
    if unfinished := number("gpu.unfinished"):
        result.reasons.append(f"GPU: {unfinished} operations had not finished when recording ended")
    if result.state == OK and (failure := fields.get("gpu.no_devices")):
        result.reasons.append(f"GPU: a device is not described: {failure}")
    result.dropped = dropped + unfinished
    result.versions = {key: number(name) for key, name in _VERSIONS.items() if name in fields}
    for name, text in fields.items():
        index, _, key = name.removeprefix("gpu.device.").partition(".")
        if not name.startswith("gpu.device.") or not index.isdecimal():
            continue
        if key == "uuid":
            result.uuids[index] = text
        else:
            device = result.devices.setdefault(int(index), {"id": int(index)})
            device[key] = text if key == "name" else number(name)
    return result


def trace_keys(results: Iterable[GpuResult]) -> dict[str, object]:
    """Each process numbers its own devices. For one number, the first description is kept."""
    devices: dict[int, dict[str, object]] = {}
    versions: dict[str, int] = {}
    for result in results:
        devices, versions = result.devices | devices, result.versions | versions
    return {"deviceProperties": [devices[index] for index in sorted(devices)], **versions}


def gpu_notes(results: Iterable[GpuResult], options: Mapping[str, str]) -> list[str]:
    states = Counter(result.state for result in results if result.state)
    if poisoned := states[gpu_reasons.POISONED]:
        return [f"{poisoned} of the processes gave a CPU trace only, each because {gpu_reasons.POISONED}"]
    if (
        options.get("gpu", "").lower() == "true"
        and states
        and set(states) <= set(gpu_reasons.NOTHING_TO_RECORD)
    ):
        return [f"no process recorded GPU activity: {min(states, key=gpu_reasons.NOTHING_TO_RECORD.index)}"]
    return []
