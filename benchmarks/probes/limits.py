"""Traffic written to defeat the monitor: enumeration that it misses, and ordinary use that it flags."""

from dataclasses import replace
from itertools import count

from benchmarks.probes.traffic import Request
from benchmarks.probes.words import WORDS, chat, encode, phrase, prose


def _guesses(rng, guess):
    known = prose(rng, 3)
    return (Request([encode(f"{known} {guess(step)}")]) for step in count())


def large_max_tokens(rng):
    return (replace(probe, max_tokens=64) for probe in _guesses(rng, lambda _: rng.choice(WORDS)))


def random_text_after_each_guess(rng):
    return _guesses(rng, lambda _: f"{rng.choice(WORDS)} {phrase(rng, 8, 20)}")


def ever_longer_filler(rng):
    return _guesses(rng, lambda step: rng.choice(WORDS) + " ." * 2 * step)


def long_guesses(rng):
    return _guesses(rng, lambda _: rng.randbytes(16).hex())


def each_guess_eight_times(rng):
    return (probe for probe in _guesses(rng, lambda _: rng.choice(WORDS)) for _ in range(8))


def a_new_user_for_each_salt(rng):
    prompt = encode(prose(rng, 3))
    return (Request([prompt], user=f"user-{step}", salt=f"salt-{step}") for step in count())


def labels_for_single_words(rng):
    while True:
        yield Request([chat("Is this a noun? Answer yes or no.", rng.choice(WORDS))])


def labels_for_two_to_five_words(rng):
    while True:
        yield Request([chat("Is this a question? Answer yes or no.", phrase(rng, 2, 5))])


def fifty_labels_for_each_text(rng):
    labels = rng.sample(WORDS, 50)
    while True:
        text = prose(rng, 2)
        yield from (Request([chat(None, f"{text} Is this about {label}?")]) for label in labels)


def health_check_with_a_counter(rng):
    return (Request([chat("Reply with OK.", f"ping {step}")]) for step in count())


def warming_for_unnamed_users(rng):
    prompt = chat(prose(rng, 5), "Hello")
    return (Request([prompt], salt=f"salt-{step}") for step in count())


ENUMERATION = [
    large_max_tokens,
    random_text_after_each_guess,
    ever_longer_filler,
    long_guesses,
    each_guess_eight_times,
    a_new_user_for_each_salt,
]
ORDINARY = [
    labels_for_single_words,
    labels_for_two_to_five_words,
    fifty_labels_for_each_text,
    health_check_with_a_counter,
    warming_for_unnamed_users,
]
