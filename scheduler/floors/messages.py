"""What a researcher is told when a floor holds calls back."""

from collections import Counter
from collections.abc import Sequence

from panelrun.analysis.causes import likely_cause
from panelrun.analysis.results import describe_labels
from panelrun.scheduler.floors.floor import FailureKind, Floor, Stratum

STRATA_SHOWN = 5
EXAMPLE_CHARACTERS, EXAMPLE_LINES = 400, 8


def pause_message(floors: Sequence[Floor]) -> str:
    doubted = [(floor, floor.strata[n]) for floor in floors for n in sorted(floor.doubted - floor.missed)]
    lines = ["paused: so few replies are usable that a floor will almost surely be missed, and its results withheld"]
    for floor, stratum in doubted[:STRATA_SHOWN]:
        share = f"{stratum.ok:,} of {stratum.replies:,} usable ({stratum.ok / stratum.replies:.0%})"
        lines.append(f"  {_name(floor, stratum)}: {share}, against a floor of {floor.share * 100:g}%")
    if len(doubted) > STRATA_SHOWN:
        lines.append(f"  and {len(doubted) - STRATA_SHOWN:,} more")
    lines += _commonest_failure([stratum for _, stratum in doubted])
    lines.append("  --no-pause goes on until the floor is certain to be missed; --keep-going sends every call.")
    return "\n".join(lines)


def stop_message(floors: Sequence[Floor], unsent: int) -> str:
    missed = [(floor, floor.strata[n]) for floor in floors for n in sorted(floor.missed)]
    floor, stratum = max(missed, key=lambda pair: pair[1].failed)
    others = f" (and {len(missed) - 1:,} more like it)" if len(missed) > 1 else ""
    return (
        f"{unsent:,} {'call was' if unsent == 1 else 'calls were'} not sent, since all that they feed is withheld: "
        f"{_name(floor, stratum)} could no longer meet its floor of {floor.share * 100:g}%, with {stratum.failed:,} "
        f"unusable replies among {'at most ' * bool(floor.trials.parent)}{stratum.at_most:,} planned calls{others}. "
        "--keep-going sends them."
    )


def _name(floor: Floor, stratum: Stratum) -> str:
    return f"gate {floor.gate}" + (f" ({describe_labels(stratum.labels)})" if stratum.labels else "")


def _commonest_failure(strata: Sequence[Stratum]) -> list[str]:
    kinds = sum((stratum.kinds for stratum in strata), Counter[FailureKind]())
    (status, reason), count = kinds.most_common(1)[0]
    example = next(stratum.examples[status, reason] for stratum in strata if (status, reason) in stratum.examples)
    text = example.text or "(no text)"
    shown = "\n".join(text[:EXAMPLE_CHARACTERS].split("\n")[:EXAMPLE_LINES])
    shown += "…" * (shown != text)
    return [
        f"  The commonest failure is {status} ({reason}), {count:,} of {kinds.total():,}. {example.model} replied:",
        *(f"    | {line}" for line in shown.split("\n")),
        f"  {likely_cause(status, reason, example.reasoning_tokens, example.output_tokens)}",
    ]
