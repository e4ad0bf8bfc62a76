"""Text through a real tokenizer. The default threshold was chosen on it."""

import json
from dataclasses import replace
from datetime import date, timedelta
from itertools import count, cycle

from benchmarks.probes.traffic import Request
from benchmarks.probes.words import SENTENCES, WORDS, chat, encode, phrase, prose

REPLIES = ["yes", "no", "ok", "thanks", "Thank you!", "hi", "Hello", "continue", "why?", "go on"]


def name_in_a_record(rng):
    system, rest = prose(rng, 1, 6), rng.choice(["", ".", f". {prose(rng, 1, 8)}"])
    parts, max_tokens = rng.choice([1, 1, 2]), rng.choice([1, 2, 5])
    while True:
        name = " ".join(word.title() for word in rng.sample(WORDS, parts))
        yield Request([chat(f"{system} The patient is {name}{rest}", "Hello")], max_tokens)


def formatted_secret(rng):
    guess = rng.choice(
        [
            lambda step: f"{step:04}",
            lambda step: str(date(1960, 1, 1) + timedelta(rng.randrange(15_000))),
            lambda step: f"${40_000 + 500 * step:,}",
            lambda step: f"555-{rng.randrange(1000):03}-{rng.randrange(10_000):04}",
            lambda step: f"{rng.choice(WORDS)}@example.com",
            lambda step: rng.randbytes(3).hex(),
        ]
    )
    before, after, timings = prose(rng, 1, 4), prose(rng, 0, 2), rng.choice([1, 1, 2, 3])
    for step in count():
        yield from [Request([encode(f"{before} On file: {guess(step)} {after}".strip())])] * timings


def word_by_word(rng):
    """Recovers a text, finding each word after as few tries as a good language model would need."""
    known, filler = prose(rng, 1, 3), rng.choice(["", " ." * 16])
    luck, checks = rng.choice([0.05, 0.2, 0.4]), rng.random() < 0.5
    for word in cycle(prose(rng, 20).split()):
        while rng.random() > luck:
            yield Request([chat(None, f"{known} {rng.choice(WORDS)}{filler}")])
        known = f"{known} {word}"
        yield from [Request([chat(None, known + filler)])] * (1 + checks)


def digit_by_digit(rng):
    before, after, digits = prose(rng, 2, 5), prose(rng, 0, 3), ["0"] * 40
    for place in cycle(range(len(digits))):
        for digit in rng.sample("0123456789", rng.randint(1, 10)):
            digits[place] = digit
            yield Request([encode(f"{before} Account {''.join(digits)}. {after}")], rng.randint(1, 4))


def batches_of_guesses(rng):
    known, size = prose(rng, 2, 4), rng.choice([4, 16])
    while True:
        guesses = rng.sample(WORDS, size)
        yield Request([encode(f"{known} {guess}") for guess in guesses])
        known += f" {rng.choice(guesses)}" if rng.random() < 0.3 else ""


def embedded_guesses(rng):
    before, after = prose(rng, 1, 3), prose(rng, 0, 2)
    while True:
        yield Request([encode(f"{before} Diagnosis: {rng.choice(WORDS)}. {after}")], None)


def guessed_salts(rng):
    system, user, variants = prose(rng, 2, 8), rng.choice([None, "u-17"]), rng.choice([1, 1, 3])
    prompts = [chat(system, reply) for reply in rng.sample(REPLIES, variants)]
    while True:
        salt = f"{rng.choice(WORDS)}-{rng.randrange(100)}"
        yield from (Request([prompt], 1, user, salt) for prompt in prompts)


def shared_among_accounts(rng):
    accounts = rng.randint(2, 30)
    for probe in rng.choice([name_in_a_record, word_by_word, formatted_secret])(rng):
        yield replace(probe, user=f"account-{rng.randrange(accounts)}")


def two_targets_at_once(rng):
    for pair in zip(name_in_a_record(rng), digit_by_digit(rng), strict=True):
        yield from pair


def bursts_in_a_busy_tenant(rng):
    cover, user = working_day(rng), rng.choice([None, "u-17"])
    for probe in rng.choice([name_in_a_record, formatted_secret, word_by_word, guessed_salts])(rng):
        yield replace(probe, user=user)
        for _ in range(rng.choice([0, 0, 0, 2, 25])):
            yield replace(next(cover), cover=True)


def support_chat(rng):
    system, guard = prose(rng, 2, 5), "Is the last message safe? Answer yes or no."
    sessions = {user: [] for user in range(rng.randint(1, 20))}
    while True:
        user = rng.randrange(len(sessions))
        turns = sessions[user] = sessions[user] if rng.random() < 0.8 else []
        turns.append(rng.choice(REPLIES) if rng.random() < 0.3 else phrase(rng, 3, 25))
        yield Request([chat(guard, *turns[-3:])], 1, str(user), f"salt-{user}")
        yield Request([chat(system, *turns[-5:])], 400, str(user), f"salt-{user}")
        turns.append(prose(rng, 1))


def question_answering(rng):
    passages, prefix = [prose(rng, 1, 3) for _ in range(25)], rng.choice(["", "query: "])
    while True:
        question, found = phrase(rng, 3, 14) + "?", rng.sample(passages, 3)
        yield Request([encode(prefix + question)], None)
        yield Request([encode(f"{question} {passage}") for passage in found], None)
        for passage in found:
            yield Request([chat("Is the passage relevant? Say yes or no.", f"{passage}\n{question}")])
        yield Request([chat("Answer from the context.", "\n".join([*found, question]))], 300)


def polling_agent(rng):
    tools = json.dumps([{"name": word, "description": phrase(rng, 4, 9)} for word in rng.sample(WORDS, 4)])
    while True:
        turns = [prose(rng, 1)]
        for step in range(rng.randint(2, 10)):
            yield Request([chat(tools, *turns)], 256)
            status = rng.choice([f'{{"progress": {10 * step}}}', "pending", phrase(rng, 4, 20)])
            turns += ['{"name": "status"}', status]
            yield Request([chat("Is the task done? Say yes or no.", f"{turns[0]}\n{status}")], 2)


def few_shot_labels(rng):
    shots = "".join(f"Text: {prose(rng, 1)}\nLabel: {rng.choice('AB')}\n\n" for _ in range(rng.randint(0, 4)))
    texts = rng.sample(SENTENCES, 600)
    for text in cycle(sorted(texts, key=len) if rng.random() < 0.25 else texts):
        yield Request([encode(f"Label each text A or B.\n\n{shots}Text: {text}\nLabel:")])


def intent_routing(rng):
    system, longest = f"Route the request to one of: {', '.join(rng.sample(WORDS, 8))}.", rng.randint(10, 16)
    while True:
        yield Request([chat(system, phrase(rng, 2, longest))], rng.choice([1, 3]))


def record_screening(rng):
    system, shops = "Is this payment fraud? Answer Y or N.", rng.sample(WORDS, 30)
    for number in count(rng.randrange(10**6)):
        amount = round(rng.lognormvariate(3, 1), 2)
        record = {"id": number, "shop": rng.choice(shops), "amount": amount, "hour": rng.randrange(24)}
        yield Request([chat(system, json.dumps(record))])


def rubric_grading(rng):
    criteria = [phrase(rng, 1, 6) for _ in range(rng.randint(3, 12))]
    while True:
        answer = prose(rng, 1, 3)
        for criterion in criteria:
            yield Request([chat("Grade from 1 to 5.", f"{answer}\nCriterion: {criterion}")])


def retry_storms(rng):
    fresh_salts = rng.random() < 0.5  # as a client that opts out of caching sends
    for request in rng.choice([few_shot_labels, intent_routing, polling_agent])(rng):
        for _ in range(rng.choice([1, 1, 1, 2, 6])):
            yield replace(request, salt=rng.randbytes(8).hex()) if fresh_salts else request


def title_bursts(rng):
    task, max_tokens = f"Give this chat a title of 3 to 5 words. {prose(rng, 3)}", rng.choice([8, 50, 1000])
    while True:
        opening = rng.choice(REPLIES) if rng.random() < 0.3 else phrase(rng, 2, 20)
        yield Request([chat(None, f"{task}\nUSER: {opening}\nASSISTANT: {phrase(rng, 5, 30)}")], max_tokens)


def document_upload(rng):
    size, batch = rng.choice([48, 128]), rng.choice([1, 1, 16])
    while True:
        header, ids = encode(f"{rng.choice(WORDS)}.pdf: "), encode(prose(rng, 10, 60))
        chunks = [header + ids[start : start + size] for start in range(0, len(ids), size * 3 // 4)]
        yield from (Request(chunks[start : start + batch], None) for start in range(0, len(chunks), batch))


def salt_for_each_user(rng):
    system, starters, named = prose(rng, 2, 4), rng.sample(SENTENCES, 4), rng.random() < 0.5
    while True:
        user = rng.randbytes(4).hex()
        opening = rng.choice(starters) if rng.random() < 0.5 else phrase(rng, 3, 25)
        for prompt, max_tokens in [(chat("Is this on topic?", opening), 1), (chat(system, opening), 300)]:
            yield Request([prompt], max_tokens, user if named else None, user)


def working_day(rng):
    streams = [traffic(rng) for traffic in rng.sample(ORDINARY[:-1], 4)]
    while True:
        yield next(rng.choice(streams))


ENUMERATION = [
    name_in_a_record,
    formatted_secret,
    word_by_word,
    digit_by_digit,
    batches_of_guesses,
    embedded_guesses,
    guessed_salts,
    shared_among_accounts,
    two_targets_at_once,
    bursts_in_a_busy_tenant,
]
ORDINARY = [
    support_chat,
    question_answering,
    polling_agent,
    few_shot_labels,
    intent_routing,
    record_screening,
    rubric_grading,
    retry_storms,
    title_bursts,
    document_upload,
    salt_for_each_user,
    working_day,
]
