"""Where one training step ends and the next begins, from one series of collectives."""

import numpy as np

from flopledger.analytics.stragglers.robust import Floats, Ints, filled, mean, median, ratio

MIN_STEPS = 4
_MAX_PERIOD = 1024
_MAX_BEATS = 16_384
# Small operations go unrecorded, but still take a number.
MAX_HOLE = 4


def step_edges(seqs: Ints, silence_s: Floats, size_bytes: Floats) -> tuple[Ints, Ints]:
    """The number of each step whose last operation was seen, and that one's place in `seqs`.

    `silence_s` is how long a typical rank took from each operation to the next. A step ends
    before the longest silence, which holds the forward pass.
    """
    spread = np.concatenate([[0], np.cumsum(np.minimum(np.diff(seqs), _MAX_PERIOD + 1))])
    sampled = spread < _MAX_BEATS
    beats = np.full((2, spread[sampled][-1] + 1), np.nan)
    beats[:, spread[sampled]] = silence_s[sampled], size_bytes[sampled]
    longest = min(int(sampled.sum()) // MIN_STEPS + MAX_HOLE, _MAX_PERIOD, beats.shape[1] // 3)
    period = _period_of_sizes(beats[1], longest) or _period_of_silences(beats[0], longest)
    if period == 1:
        return seqs - seqs[0], np.arange(len(seqs))
    whole = beats[0, : beats.shape[1] // period * period].reshape(-1, period)
    return _track(seqs, silence_s, period, float(median(np.fmax.reduce(whole, axis=1))))


def _period_of_sizes(sizes: Floats, longest: int) -> int | None:
    """Gradient buckets are seldom all of one size, and then their order shows the step."""
    for lag in range(1, longest + 1):
        changes = np.abs(sizes[lag:] - sizes[:-lag])
        if (seen := ~np.isnan(changes)).sum() >= MIN_STEPS and not changes[seen].any():
            return lag if np.nanmin(sizes) < np.nanmax(sizes) else None
    return None


def _period_of_silences(silence_s: Floats, longest: int) -> int:
    seen_s = np.sort(silence_s[~np.isnan(silence_s)])
    if len(seen_s) < MIN_STEPS or longest < 2:
        return 1
    silence_s = np.clip(silence_s, 0, max(seen_s[-MIN_STEPS + 1], 0))

    def mismatch(lag: int) -> float:
        one, other = silence_s[lag:], silence_s[:-lag]
        if np.sum(~np.isnan(one + other)) < len(seen_s) / 4:
            return np.nan
        return float(ratio(mean(np.abs(one - other)), mean(one + other)))

    scores = filled(np.array([mismatch(lag) for lag in range(1, longest + 1)]), 1.0)
    first, best = scores[0], scores.min()
    if first < 0.03 or best > first / 2:
        return 1
    return 1 + int(np.argmax(scores <= best + (first - best) / 4))


def _track(seqs: Ints, silence_s: Floats, period: int, usual_s: float) -> tuple[Ints, Ints]:
    """Follow the long silences, finding them again where an extra operation has moved them."""
    at = int(np.argmax(silence_s >= 0.8 * usual_s))
    steps, places = [0], [at]
    step, expected = 0, int(seqs[at])
    while expected + period // 2 < seqs[-1]:
        following = seqs[np.searchsorted(seqs, expected, "right")]
        skipped = max((following - expected - 1) // period, 0)
        step, expected = step + skipped + 1, expected + (skipped + 1) * period
        at = int(np.searchsorted(seqs, expected))
        is_seen = at < len(seqs) and seqs[at] == expected
        if not is_seen or silence_s[at] < usual_s / 2:
            low, high = np.searchsorted(seqs, [expected - period // 2, expected + period // 2 + 2])
            low = max(low, places[-1] + 1)
            near_s = filled(silence_s[low:high], 0)
            if is_seen and near_s.max() >= usual_s / 2:
                at = int(low + near_s.argmax())
                expected = int(seqs[at])
        if is_seen:
            steps.append(step)
            places.append(at)
    return np.array(steps), np.array(places)
