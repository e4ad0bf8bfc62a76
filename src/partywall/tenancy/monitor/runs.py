"""Links each prompt to the latest one that is nearly the same, and scores the runs that result.

A template filled with real text makes a loose cloud of prompts, of which a few happen to be close.
Enumeration makes a tight chain. So a run gains a point for each new guess, and loses points for time and
for each looser relative that came between two links.
"""

from typing import NamedTuple

from partywall.tenancy.monitor.alerts import Pattern
from partywall.tenancy.monitor.sketch import Sketch, differing_tokens, distance_of

NEAR = distance_of(4)
# Dates, codes and names are long guesses, but unlike prose they nearly keep their length.
NEAR_BY_CHANGE_OF_LENGTH = {0: distance_of(12), 1: distance_of(10), 2: distance_of(8), 3: distance_of(6)}
RELATED = distance_of(48)
SECONDS_PER_POINT = 30.0
REPEATS_A_GUESS = 2  # so many repeats earn one point, and a run earns at most one that way for each guess
_FEW = 4  # guesses that chance can link, and whose repeats earn nothing
_DRIFT = 4  # how far a sweep may seem to stray from its first prompt, since bits collide


class Run(NamedTuple):
    last: Sketch
    at: float
    score: float
    started: float
    first: int  # the shingles of the first prompt
    probes: int
    salts: int  # the probes that were an old prompt with a new salt
    streak: int  # the latest probes that came from one user
    widest: int  # the greatest distance between two links
    longest: int
    repeats: int  # the repeats that earned points

    @property
    def pattern(self) -> Pattern:
        if 2 * self.salts > self.probes:
            return "salt_cycling"
        moved = (self.first ^ self.last.shingles).bit_count() > self.widest + _DRIFT
        return "moving_point" if moved else "sweep"

    @property
    def user(self) -> bytes | None:
        return self.last.user if 2 * self.streak > self.probes else None

    @property
    def evidence(self) -> dict[str, int]:
        return {
            "probes": self.probes,
            "salts": self.salts,
            "seconds": round(self.at - self.started),
            "prompt_tokens": self.last.length,
            "differing_tokens": differing_tokens(self.widest),
        }


class Trail:
    """The latest distinct prompts of a tenant or of an end user, each with the run that it ended."""

    __slots__ = ("_ceiling", "_runs", "_size", "suspected_until", "throttled_until")

    def __init__(self, size: int, ceiling: float) -> None:
        self._size = size
        self._ceiling = ceiling  # on a score, so that a long run is forgotten as soon as a short one
        self._runs: dict[bytes, Run] = {}
        self.throttled_until = self.suspected_until = float("-inf")

    def follow(self, sketch: Sketch, now: float, *, new_prompt: bool, new_salt: bool) -> Run:
        run = self._extend(sketch, now, new_prompt, new_salt) or Run(
            sketch, now, 1.0, now, sketch.shingles, 1, 0, 1, 0, sketch.length, 0
        )
        self._runs.pop(sketch.digest, None)
        self._runs[sketch.digest] = run
        if len(self._runs) > self._size:
            del self._runs[next(iter(self._runs))]
        return run

    def _extend(self, sketch: Sketch, now: float, new_prompt: bool, new_salt: bool) -> Run | None:
        shingles, length = sketch.shingles, sketch.length
        related = min(RELATED, length)
        passed = 0
        for run in reversed(self._runs.values()):
            distance = (shingles ^ run.last.shingles).bit_count()
            # A short prompt is close to others even if it shares nothing with them.
            if distance < related and (distance < run.last.length or not new_prompt):
                if distance <= _reach(run, length):
                    break
                passed += 1
        else:
            return None
        # The wider the link, the likelier it is chance, and the more a loose relative counts against it.
        # A repeat among loose relatives is likelier still: people often say the same few words.
        doubt = passed * ((distance / NEAR) ** 2 if new_prompt else 2)
        score = run.score - doubt - max(0.0, now - run.at) / SECONDS_PER_POINT
        if score <= 0:
            return None
        # A prompt that only grows is a client decoding or moderating a stream, and tests no alternative.
        probe = int(new_salt or (new_prompt and length <= run.longest))
        # Whoever goes by timing sends each guess several times. Retries alone, with no guesses, earn nothing.
        repeat = int(not new_prompt and not new_salt and run.repeats < REPEATS_A_GUESS * (run.probes - _FEW))
        return Run(
            sketch,
            now,
            min(score + probe + repeat / REPEATS_A_GUESS, self._ceiling),
            run.started,
            run.first,
            run.probes + probe,
            run.salts + new_salt,
            probe + (run.streak if sketch.user == run.last.user else 0),
            max(distance, run.widest),
            max(length, run.longest),
            run.repeats + repeat,
        )


def _reach(run: Run, length: int) -> int:
    """How far from the run's last prompt one of this length may be, and still join it."""
    change = abs(length - run.last.length)
    if change and run.salts:  # or retries with fresh salts would add up over a series of short texts
        return NEAR
    return NEAR_BY_CHANGE_OF_LENGTH.get(change, NEAR)
