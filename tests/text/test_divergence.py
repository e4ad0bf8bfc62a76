import pytest

from partywall.text.divergence import diverge

RULES = "Answer questions about walls, and keep it short."


@pytest.mark.parametrize(
    ("declared", "sent", "kind"),
    [
        (RULES, f"{RULES} More.", None),
        (RULES, RULES.replace(", ", ",\xa0"), "white_space"),
        (RULES, f"\ufeff{RULES}", "white_space"),
        (f"{RULES}\n{RULES}", f"{RULES}\n\n  {RULES}", "white_space"),
        ("Caf\xe9 rules", "Cafe\u0301 rules", "accents"),
        (RULES, f"Current date: 1 May 2030\n{RULES}", "date"),
        (f"It is May 9, 2030. {RULES}", f"It is May 10, 2030. {RULES}", "date"),
        (f"It is Monday. {RULES}", f"It is Tuesday. {RULES}", "date"),
        (f"2030-05-01T10:15:00Z {RULES}", f"2030-05-01T10:15:07Z {RULES}", "date"),
        (f"01.05.2030 {RULES}", f"02.05.2030 {RULES}", "date"),
        ("You help Ann. Today is 2030-05-01.", "You help Bob. Today is 2030-05-01.", "other_text"),
        ("You may 2 times ask Ann.", "You may 2 times ask Bob.", "other_text"),
        (RULES, RULES.replace("walls,", "walls or roofs,"), "other_text"),
        (RULES, RULES[:20], "other_text"),
    ],
)
def test_the_likely_cause(declared, sent, kind):
    parting = diverge(declared, sent)
    assert (parting and parting.kind) == kind
