"""Put a live log's facts as they would be had the log been read from a file."""

from collections import Counter
from collections.abc import Iterator

from flopledger.analytics.assembly.log_facts import Fact
from flopledger.core.facts import LOG_FORMAT_SETTING, Kind
from flopledger.core.live_lines import crc_in, part_in, tag_in, trainer_tag

_LINES_IN_A_GENERATION = 2**40
# As in a file, these outrank the trainer's own lines beside them.
_PREFERRED_FORMATS = ("log_pattern", "mllog")


def read_live(facts: list[Fact]) -> tuple[str | None, list[Fact]]:
    """Whose log it is, once it has a step, and its facts without any other trainer's steps."""
    names = sorted(fact["value"] for fact in facts if fact["name"] == LOG_FORMAT_SETTING)
    facts = [fact for fact in facts if fact["name"] != LOG_FORMAT_SETTING]
    steps = Counter(tag_in(fact["digest"]) for fact in facts if fact["kind"] == Kind.STEP)
    preferred = [name for name in _PREFERRED_FORMATS if name in names]
    name = max(preferred[:1] or names, key=lambda name: steps[trainer_tag(name)], default=None)
    if name:
        own_tags = (0, trainer_tag(name))
        facts = [fact for fact in facts if tag_in(fact["digest"]) in own_tags]
    facts.sort(key=lambda fact: (fact["line"], part_in(fact["digest"])))
    return name, list(_with_a_line_for_each_part(_in_generations(facts)))


def _in_generations(facts: list[Fact]) -> list[Fact]:
    """A requeue can overwrite a log. Each writing of it then goes after the one before."""
    texts = {(fact["line"], crc_in(fact["digest"])) for fact in facts}
    if len(texts) == len({line for line, _ in texts}):
        return facts
    ordered: list[Fact] = []
    base = last_line = 0
    for fact in sorted(facts, key=lambda fact: (fact["observed_us"] or 0, fact["line"])):
        if fact["line"] < last_line:
            base += _LINES_IN_A_GENERATION
            # Lines that both writings share are stored once, so the launch may not be repeated.
            launch = {"kind": Kind.LAUNCH, "name": "", "line": base, "digest": 0}
            ordered.append(dict.fromkeys(fact) | launch)
        last_line = fact["line"]
        ordered.append(fact | {"line": base + last_line})
    return ordered


def _with_a_line_for_each_part(facts: list[Fact]) -> Iterator[Fact]:
    added = last_part = last_line = 0
    for fact in facts:
        if fact["line"] != last_line:
            added += last_part
        last_line, last_part = fact["line"], part_in(fact["digest"])
        yield fact | {"line": last_line + added + last_part} if added + last_part else fact
