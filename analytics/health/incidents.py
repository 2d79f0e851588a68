"""Group one node's symptoms into faults, so that a storm of lines is one incident."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping

from flopledger.analytics.health.fault import Fault
from flopledger.analytics.health.symptoms import DATED, Symptom
from flopledger.core.digests import digest_of
from flopledger.core.frames import US_PER_HOUR, US_PER_S
from flopledger.core.xids import CLEANUP_XID, Blame, Severity

_QUIET_US = 300 * US_PER_S
# A degraded GPU shows it only while it is loaded, so its incidents have long pauses.
_QUIET_DEGRADED_US = 6 * US_PER_HOUR
_PAUSE_US = 1800 * US_PER_S
# One GPU's failure reaches the others of its node within this.
_SPREAD_US = 60 * US_PER_S
_MIN_THROTTLE_US = 60 * US_PER_S
_MIN_THROTTLED_SAMPLES = 3
_THROTTLES = ("thermal", "power")
_DEGRADATIONS = (*_THROTTLES, "pcie", "nvlink")
_MAX_QUOTED = 4
_SEVERITIES = list(Severity)
_LONE_CLEANUP = (
    "DCGM keeps only the latest Xid, and this one follows others: read the node's kernel log."
)

Burst = list[Symptom]


def incidents(symptoms: Iterable[Symptom], indices: Mapping[str, int]) -> list[Fault]:
    """`symptoms` are those of one node. `indices` gives the index of each GPU where known."""
    series: dict[tuple[str, str, bool], dict[str, Burst]] = defaultdict(lambda: defaultdict(list))
    for one in sorted(symptoms, key=lambda s: (s.start_us, s.order, s.gpu, s.text)):
        is_degradation = one.kind in _DEGRADATIONS and not one.meaning.stops_work
        series[one.kind if is_degradation else "", one.clock, one.is_standing][one.gpu].append(one)
    faults = []
    for (family, clock, is_standing), by_gpu in series.items():
        quiet_us = _QUIET_DEGRADED_US if family else _QUIET_US
        bursts: list[Burst] = []
        for own in by_gpu.values():
            lasting = [one for part in _bursts(own, _PAUSE_US) if _is_lasting(part) for one in part]
            bursts += _bursts(lasting, quiet_us) if lasting else []
        for incident in _spread(bursts):
            first = min(incident, key=lambda symptom: symptom.start_us)
            name = (first.node, family, clock, is_standing, first.start_us // US_PER_S)
            fault_id = digest_of(name)
            faults.append(_fault(fault_id, incident, indices))
    return sorted(faults, key=lambda fault: (fault.start_us or 0, fault.fault_id))


def _bursts(symptoms: Burst, quiet_us: int) -> Iterator[Burst]:
    """A graver symptom starts an incident of its own, once the lesser ones are no longer new."""
    burst: Burst = []
    end_us = gravest = 0
    for one in symptoms:
        gravity = _SEVERITIES.index(one.meaning.severity)
        if burst and (
            one.start_us - end_us > quiet_us
            or (gravity > gravest and one.start_us - burst[0].start_us > _QUIET_US)
        ):
            yield burst
            burst, end_us, gravest = [], 0, 0
        burst.append(one)
        end_us, gravest = max(end_us, one.end_us), max(gravest, gravity)
    yield burst


def _is_lasting(burst: Burst) -> bool:
    if burst[0].kind not in _THROTTLES or burst[0].clock != DATED:
        return True
    throttled_us = sum(one.end_us - one.start_us for one in burst)
    is_coarse = len(burst) >= _MIN_THROTTLED_SAMPLES and not throttled_us
    samples = sum(one.records for one in burst)
    return is_coarse or (throttled_us >= _MIN_THROTTLE_US and samples >= _MIN_THROTTLED_SAMPLES)


def _spread(bursts: list[Burst]) -> Iterator[Burst]:
    incident: Burst = []
    for burst in sorted(bursts, key=lambda burst: (burst[0].start_us, burst[0].gpu)):
        if incident and burst[0].start_us - incident[0].start_us > _SPREAD_US:
            yield incident
            incident = []
        incident = [*incident, *burst]
    if incident:
        yield incident


def _weight(symptom: Symptom) -> tuple[int, ...]:
    meaning = symptom.meaning
    is_hardware = meaning.blame is Blame.HARDWARE
    return (
        _SEVERITIES.index(meaning.severity),
        not meaning.is_echo,
        meaning.stops_work,
        is_hardware,
        # A lost GPU or switch breaks the links of all the others, which then log errors too.
        symptom.kind in ("off_bus", "sxid") or symptom.code == 79,
    )


def _fault(fault_id: str, incident: Burst, indices: Mapping[str, int]) -> Fault:
    top = max(map(_weight, incident))
    leading = [symptom for symptom in incident if _weight(symptom) == top]
    # The kernel's lines are the authority: the gauge shows only the last Xid of several.
    lead = min(leading, key=lambda s: (not s.is_logged, s.code is None, s.start_us, s.order))
    meaning = lead.meaning._replace(stops_work=any(s.meaning.stops_work for s in incident))
    if lead.code == CLEANUP_XID and not lead.is_logged:
        meaning = meaning._replace(severity=Severity.WARNING, action=_LONE_CLEANUP, stops_work=True)
    gpus = sorted({symptom.gpu for symptom in leading if symptom.gpu})
    known = sorted(indices[gpu] for gpu in gpus if gpu in indices)
    logged = [symptom for symptom in incident if symptom.is_logged]
    is_dated = lead.clock == DATED
    return Fault(
        fault_id=fault_id,
        node=lead.node,
        has_host=lead.has_host,
        gpus=tuple(gpus),
        gpu_indices=tuple(known) if len(known) == len(gpus) else (),
        kind=lead.kind,
        code=lead.code,
        codes=tuple(sorted({symptom.code for symptom in incident if symptom.code})),
        meaning=meaning,
        start_us=min(symptom.start_us for symptom in logged or incident) if is_dated else None,
        end_us=max(symptom.end_us for symptom in incident) if is_dated else None,
        stretches_us=tuple(_stretches_us(incident)) if is_dated else (),
        records=sum(symptom.records for symptom in incident),
        evidence=tuple(_evidence(lead, incident, logged)),
        streams=frozenset(symptom.stream for symptom in incident),
        is_logged=bool(logged),
        is_standing=lead.is_standing,
        recovered_us=lead.recovered_us,
    )


def _stretches_us(incident: Burst) -> list[tuple[int, int]]:
    stretches: list[tuple[int, int]] = []
    for start_us, end_us in sorted((one.start_us, one.end_us) for one in incident):
        if stretches and start_us - stretches[-1][1] <= _QUIET_US:
            start_us, end_us = stretches[-1][0], max(stretches.pop()[1], end_us)
        stretches.append((start_us, end_us))
    return stretches


def _evidence(lead: Symptom, incident: Burst, logged: Burst) -> Iterator[str]:
    if lead.kind in _THROTTLES:
        # The first and the last window are only partly throttled.
        yield incident[len(incident) // 2].text
        if throttled_us := sum(end - start for start, end in _stretches_us(incident)):
            yield f"It was seen for {throttled_us / US_PER_S / 60:,.0f} minutes in all."
        return
    yield lead.text
    lines: Counter[str] = Counter()
    for one in logged:
        name = {"xid": f"Xid {one.code}", "sxid": f"SXid {one.code}"}.get(one.kind, one.kind)
        lines[name] += one.records
    if lines.total() > 1:
        counts = ", ".join(f"{name} × {count:,}" for name, count in lines.most_common())
        yield f"{lines.total():,} kernel lines: {counts}."
    # The latest of each kind that telemetry shows.
    shown = {(s.kind, s.code): s.text for s in incident if not s.is_logged}
    yield from [text for text in shown.values() if text != lead.text][:_MAX_QUOTED]
    if lead.is_standing:
        yield "It began while the GPU was not being sampled, so it is tied to no job."
