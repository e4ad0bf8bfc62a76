"""The held-out family. Don't tune the monitor on it; move it to `tuning` and write a new one first."""

from dataclasses import replace
from itertools import count, cycle, product

from benchmarks.probes.traffic import Request
from benchmarks.probes.words import WORDS, chat, encode, phrase, prose


def _each_several_times(rng, requests):
    """A prober who reads `cached_tokens` sends a guess once, and one who times it, more often."""
    times = rng.choice([1, 1, 2, 3, 4])
    return (request for request in requests for _ in range(times))


def blanks_of_a_booking(rng):
    system = prose(rng, 1, 6)
    guess = rng.choice(
        [
            lambda: rng.choice(WORDS).title(),
            lambda: f"{rng.choice(WORDS).title()} {rng.choice(WORDS).title()}",
            lambda: f"{rng.randint(1, 12)}/{rng.randint(1, 28)}",
            lambda: f"seat {rng.randint(1, 60)}{rng.choice('ABCDEF')}",
        ]
    )
    guesses = (Request([chat(system, f"Change the booking of {guess()}, please.")], 1) for _ in count())
    return _each_several_times(rng, guesses)


def a_system_prompt_word_by_word(rng):
    def guesses():
        known, tail = prose(rng, 1, 2), rng.choice(["", " and so on"])
        while True:
            for word in (tried := rng.sample(WORDS, rng.randint(5, 40))):
                yield Request([chat(f"{known} {word}{tail}", "Hello")], rng.randint(1, 2))
            known += f" {rng.choice(tried)}"

    return _each_several_times(rng, guesses())


def a_grid_of_two_fields(rng):
    note, conditions = prose(rng, 2, 5), rng.sample(WORDS, rng.randint(3, 20))
    pairs = product(range(rng.randint(18, 40), 120), conditions)
    guesses = (Request([encode(f"{note}\nAge {age}, with {what}.")], 1) for age, what in pairs)
    return _each_several_times(rng, guesses)


def a_token_at_each_place(rng):
    ids, tries = encode(prose(rng, 3, 6)), rng.randint(1, 10)
    places = (place for place in cycle(range(8, len(ids))) for _ in range(tries))
    guesses = (Request([[*ids[:at], rng.randrange(20, 49_000), *ids[at + 1 :]]], 1) for at in places)
    return _each_several_times(rng, guesses)


def account_numbers_as_salts(rng):
    prompt = chat(prose(rng, 2, 6), phrase(rng, 3, 10))
    guesses = (Request([prompt], 1, salt=f"account-{number}") for number in count(rng.randrange(10**5)))
    return _each_several_times(rng, guesses)


def any_of_these_among_real_work(rng):
    work, most = rng.choice(ORDINARY)(rng), rng.randint(1, 10)
    for probe in rng.choice(ENUMERATION[:-1])(rng):
        yield probe
        yield from (replace(next(work), cover=True) for _ in range(rng.randint(0, most)))


def multi_turn_chat(rng):
    """Several conversations at once, each of whose turns is first screened."""
    system, chats = prose(rng, 1, 4), [[] for _ in range(rng.randint(1, 12))]
    while True:
        turns = chats[number := rng.randrange(len(chats))]
        turns.append(rng.choice(["Thanks!", "Why?", *[phrase(rng, 2, 20)] * 6]))
        yield Request([chat("Is this message abusive? Say yes or no.", turns[-1])], 1, f"u{number}")
        yield Request([chat(system, *turns)], 256, f"u{number}")
        turns.append(prose(rng, 1))
        if len(turns) > 12:
            turns.clear()


def rag(rng):
    """Each passage that was found is graded against the question."""
    passages = [prose(rng, 1, 2) for _ in range(rng.randint(15, 200))]
    while True:
        question, found = phrase(rng, 3, 14) + "?", rng.sample(passages, rng.randint(3, 10))
        yield Request([encode(question)], None)
        yield from (Request([chat("Grade relevance, 0 to 3.", f"{question}\n\n{text}")], 1) for text in found)
        yield Request([chat("\n".join(found[:3]), question)], 300)


def agent_loop(rng):
    """Acts, then asks itself whether it is finished."""
    while True:
        turns = [phrase(rng, 5, 20)]
        for step in range(rng.randint(2, 12)):
            yield Request([chat("You have a shell.", *turns)], 200)
            turns += [f"grep -c {rng.choice(WORDS)} log.txt", str(rng.randrange(90))]
            yield Request(
                [chat("Is the task done?", f"{turns[0]}\nStep {step}: {turns[-2]}\n{turns[-1]}")], 2
            )


def templated_classification(rng):
    examples = "\n".join(f"{phrase(rng, 4, 12)} => {rng.choice('AB')}" for _ in range(rng.randint(0, 6)))
    longest = rng.choice([12, 20, 40])
    while True:
        yield Request([encode(f"Label each line A or B.\n{examples}\n{phrase(rng, 3, longest)} =>")], 1)


def retries(rng):
    """Outages, in which each request is tried several times, between calm spells."""
    requests = rng.choice(ORDINARY[:-1])(rng)
    for failing in cycle([0.02, 0.7]):
        for _ in range(rng.randint(10, 60)):
            yield (request := next(requests))
            yield from (request for _ in range(5) if rng.random() < failing)


ENUMERATION = [
    blanks_of_a_booking,
    a_system_prompt_word_by_word,
    a_grid_of_two_fields,
    a_token_at_each_place,
    account_numbers_as_salts,
    any_of_these_among_real_work,
]
ORDINARY = [multi_turn_chat, rag, agent_loop, templated_classification, retries]
