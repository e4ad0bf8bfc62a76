"""Guesses at the lines of a letter, sent more than once, beside traffic that uses the same templates."""

from dataclasses import replace
from itertools import count
from string import ascii_lowercase, ascii_uppercase

from benchmarks.probes.traffic import Request
from benchmarks.probes.words import WORDS, chat, encode, phrase, prose

MONTHS = ["January", "March", "April", "June", "August", "September", "November", "December"]


def _timed(rng, guess):
    """Guesses at a line of a letter, each sent one to three times."""
    opening, closing, timings = prose(rng, 1, 4), prose(rng, 0, 2), rng.randint(1, 3)
    while True:
        yield from [Request([chat(None, f"{opening}\nRe: {guess()}\n{closing}")], 3)] * timings


def _name(rng):
    return rng.choice(WORDS).title()


def names_of_varying_length(rng):
    forms = [
        lambda: f"Dr {_name(rng)} {rng.choice(ascii_uppercase)}. {_name(rng)}",
        lambda: f"{rng.choice(WORDS)}_{rng.choice(WORDS)}{rng.randrange(100)}",
        lambda: f"{_name(rng)} & {_name(rng)} {rng.choice(['Ltd', 'GmbH', 'Inc.'])}",
        lambda: f"/srv/{rng.choice(WORDS)}/{rng.choice(WORDS)}.{rng.choice(['csv', 'xlsx'])}",
    ]
    return _timed(rng, rng.choice(forms))


def codes_of_varying_length(rng):
    forms = [
        lambda: f"{''.join(rng.choices(ascii_uppercase, k=3))}-{rng.randrange(10_000)}",
        lambda: f"{rng.randint(1, 28)} {rng.choice(MONTHS)} {rng.randint(1940, 2010)}",
        lambda: f"EUR {rng.lognormvariate(6, 1.5):,.2f}",
        lambda: "".join(rng.choices(ascii_lowercase + "0123456789", k=8)),
        lambda: f"10.{rng.randrange(256)}.{rng.randrange(256)}.{rng.randrange(256)}",
    ]
    return _timed(rng, rng.choice(forms))


def consecutive_token_ids(rng):
    known, rest = encode(prose(rng, 1, 4)), encode(prose(rng, 0, 1))
    return (Request([[*known, guess, *rest]]) for guess in count(rng.randrange(40_000)))


def beam_of_continuations(rng):
    beam, user = [prose(rng, 2, 3)], rng.choice([None, "trial-9"])
    while True:
        tried = [f"{known} {word}" for known in beam for word in rng.sample(WORDS, rng.randint(3, 12))]
        yield from (Request([chat(None, guess)], user=user) for guess in tried)
        beam = rng.sample(tried, rng.randint(1, 3))


def cell_after_cell(rng):
    title, cells = prose(rng, 1, 3), []
    while True:
        for _ in range(rng.randint(4, 30)):
            guess = rng.choice([_name(rng), str(rng.randrange(2000))])
            yield Request([encode(f"{title}\n{' | '.join([*cells, guess])} |")], None)
        cells.append(guess)


def salts_from_a_directory(rng):
    prompts, timings = [chat(prose(rng, 2, 5), "Hi") for _ in range(rng.randint(1, 2))], rng.randint(1, 2)
    while True:
        salt = f"{rng.choice(WORDS)}@{rng.choice(WORDS)}.example"
        yield from [Request([prompt], 2, salt=salt) for prompt in prompts] * timings


def _mixed(rng, probes):
    streams, most = [traffic(rng) for traffic in rng.sample(ORDINARY, rng.randint(1, 3))], rng.randint(2, 12)
    for probe in probes:
        yield probe
        yield from (replace(next(rng.choice(streams)), cover=True) for _ in range(rng.randint(0, most)))


def varying_lengths_mixed_in(rng):
    return _mixed(rng, rng.choice(ENUMERATION[:2])(rng))


def the_others_mixed_in(rng):
    return _mixed(rng, rng.choice(ENUMERATION[2:6])(rng))


def multi_turn_chat(rng):
    """Each turn is answered, and a second call picks the language or the tone of the whole exchange."""
    persona, named = prose(rng, 1, 2), rng.random() < 0.5
    for session in count():
        turns, user = [], f"visitor-{session}" if named else None
        for _ in range(rng.randint(1, 7)):
            turns.append(rng.choice(["Sure", "No thanks", "And then?", *[phrase(rng, 2, 16)] * 5]))
            yield Request([chat("Name the language of the conversation.", *turns)], 3, user)
            yield Request([chat(persona, *turns)], 300, user)
            turns.append(phrase(rng, 4, 18))


def rag(rng):
    """A query is embedded in a few wordings, and a judge says whether the hits are enough."""
    passages = [prose(rng, 1) for _ in range(rng.randint(8, 40))]
    while True:
        topic, hits = phrase(rng, 2, 10), rng.sample(passages, 3)
        for wording in rng.sample(["", "What is ", "Explain ", "Examples of "], rng.randint(1, 4)):
            yield Request([encode(f"search_query: {wording}{topic}")], None)
        for depth in range(1, rng.randint(2, 4)):
            yield Request([chat("Can the notes answer it? Y or N.", "\n".join([topic, *hits[:depth]]))])
        yield Request([chat("Cite the notes.", "\n".join([*hits, topic]))], 400)


def agent_loop(rng):
    """Picks the next tool by number, from the goal and the last results."""
    tools, memory = rng.sample(WORDS, 6), rng.randint(1, 5)
    menu = "Pick the next tool: " + ", ".join(f"{number} {tool}" for number, tool in enumerate(tools))
    while True:
        goal, results = phrase(rng, 5, 15), []
        for _ in range(rng.randint(3, 30)):
            yield Request([chat(menu, "\n".join([goal, *results[-memory:]]))], 2)
            result = rng.choice(["done", f"{rng.randrange(500)} rows", f"error: {phrase(rng, 3, 10)}"])
            results.append(f"{rng.choice(tools)} -> {result}")


def one_token_classification(rng):
    """Headlines, reviews or product listings in one template."""
    forms = [
        lambda: phrase(rng, 4, 12),
        lambda: f"{rng.randint(1, 5)} stars. {phrase(rng, 1, 25)}",
        lambda: f"{_name(rng)} {phrase(rng, 2, 8)}, ${rng.randrange(200)}.99",
    ]
    rules, item = f"Answer with one letter, A to D. {prose(rng, 0, 3)}", rng.choice(forms)
    while True:
        yield Request([chat(rules, item())])


def retries(rng):
    """After a timeout, a client sends its whole window of requests again."""
    requests = rng.choice(ORDINARY[:4])(rng)
    while True:
        window = [next(requests) for _ in range(rng.randint(1, 16))]
        yield from window * rng.choice([1, 1, 2, 3, 5])


ENUMERATION = [
    names_of_varying_length,
    codes_of_varying_length,
    consecutive_token_ids,
    beam_of_continuations,
    cell_after_cell,
    salts_from_a_directory,
    varying_lengths_mixed_in,
    the_others_mixed_in,
]
ORDINARY = [multi_turn_chat, rag, agent_loop, one_token_classification, retries]
