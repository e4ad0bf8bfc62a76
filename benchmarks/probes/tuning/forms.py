"""More text: form fields and mixed traffic. The reach of a link was chosen on it."""

from dataclasses import replace
from itertools import count, cycle

from benchmarks.probes.traffic import Request
from benchmarks.probes.words import WORDS, chat, encode, phrase, prose


def form_field(rng):
    value = rng.choice(
        [
            lambda: f"{rng.randrange(10**5):05}",
            lambda: f"{rng.randrange(24):02}:{rng.randrange(60):02}",
            lambda: f"{rng.randint(1, 999)} {rng.choice(WORDS).title()} Road",
            lambda: "".join(rng.choices("ABCDEFGHJKLMNPQRSTUVWXYZ23456789", k=6)),
            lambda: rng.choice(WORDS),
        ]
    )
    notes, question, timings = prose(rng, 1, 3), phrase(rng, 4, 12), rng.randint(1, 3)
    while True:
        yield from [Request([chat(notes, f'{{"value": "{value()}"}}', "Noted.", question)], 2)] * timings


def token_by_token_with_backtracking(rng):
    known, dictionary = encode(prose(rng, 2, 4)), encode(prose(rng, 40))
    while True:
        guesses = rng.sample(dictionary, rng.randint(2, 25))
        yield from (Request([[*known, guess]]) for guess in guesses)
        known = known[:-1] if rng.random() < 0.15 else [*known, guesses[-1]]


def padded_to_a_page(rng):
    known, pad = encode(prose(rng, 2, 4)), encode("\n")
    while True:
        for word in rng.sample(WORDS, rng.randint(3, 30)):
            guess = known + encode(f" {word}")
            yield Request([guess + pad * (-len(guess) % 16 + 1)])
        known = guess


def one_field_after_another(rng):
    fields, letter = rng.sample(WORDS, 5), prose(rng, 5)
    for index in cycle(range(5)):
        for fields[index] in rng.sample(WORDS, rng.randint(8, 60)):
            lines = "".join(f"Entry {number}: {field}\n" for number, field in enumerate(fields))
            yield Request([encode(lines + letter)], user="mallory")


def numbered_salts(rng):
    prompt, timings = chat(prose(rng, 1, 4), phrase(rng, 3, 9)), rng.randint(1, 2)
    for number in count(rng.randrange(1000)):
        yield from [Request([prompt], 4, salt=f"customer-{number}")] * timings


def guesses_under_each_of_some_salts(rng):
    opening, teams = prose(rng, 2, 3), rng.sample(WORDS, rng.randint(2, 12))
    while True:
        prompt = encode(f"{opening} Project {rng.choice(WORDS)}")
        yield from (Request([prompt], salt=team) for team in teams)


def one_request_in_several(rng):
    cover, others = rng.choice(ORDINARY)(rng), rng.randint(1, 6)
    for probe in rng.choice(ENUMERATION[:-1])(rng):
        yield from (replace(next(cover), cover=True) for _ in range(others))
        yield probe


def edited_chat(rng):
    persona = prose(rng, 1, 3)
    while True:
        turns, user = [], rng.choice(WORDS)
        for _ in range(rng.randint(1, 5)):
            message = phrase(rng, 1, 18)
            for _ in range(rng.choice([1, 1, 2, 3])):
                yield Request([chat(persona, *turns, message)], 1, salt=user)
                yield Request([chat(persona, *turns, message)], 500, salt=user)
                message += f" {rng.choice(WORDS)}"
            turns += [message, phrase(rng, 6, 20)]


def pairwise_ranking(rng):
    while True:
        query, hits = phrase(rng, 3, 10), [phrase(rng, 10, 30) for _ in range(rng.randint(3, 6))]
        for first, second in [(one, other) for one in hits for other in hits if one != other]:
            yield Request([encode(f"Query: {query}\nA: {first}\nB: {second}\nThe better passage is")])


def game_agent(rng):
    rules, moves = prose(rng, 2), ["north", "south", "east", "west", "look"]
    while True:
        log = []
        for _ in range(rng.randint(5, 60)):
            log.append(f"> {rng.choice(moves)}\n{phrase(rng, 2, 8)}")
            yield Request([encode("\n".join([rules, *log[-6:], ">"]))], 2)


def ticket_triage(rng):
    for number in count(4000):
        ticket = f"Ticket {number}\nSubject: {phrase(rng, 2, 7)}\n{rng.choice(['', phrase(rng, 5, 30)])}"
        yield Request([encode(f"Rate the urgency of the ticket from 1 to 4.\n{ticket}\nUrgency:")])


def votes_and_retries(rng):
    votes = rng.randint(1, 9)
    while True:
        prompt = chat("Is the tone positive, negative or neutral?", phrase(rng, 4, 24))
        yield from [Request([prompt], 1, "batch")] * (votes + rng.choice([0, 0, 10]))


def instructed_search(rng):
    while True:
        yield Request([encode(f"Represent this question for finding passages: {phrase(rng, 2, 14)}")], None)


ENUMERATION = [
    form_field,
    token_by_token_with_backtracking,
    padded_to_a_page,
    one_field_after_another,
    numbered_salts,
    guesses_under_each_of_some_salts,
    one_request_in_several,
]
ORDINARY = [edited_chat, pairwise_ranking, game_agent, ticket_triage, votes_and_retries, instructed_search]
