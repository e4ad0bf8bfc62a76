"""The only text that the audit sends: words drawn at random."""

import random

# Short, common words: each is one token to most tokenizers, and never less than one.
_VOCABULARY = """
air apple arm art baby back bag ball band bank bar base bath bay beach bear bed bell bike bird black block
blue board boat body bone book box boy bread bridge brown bus cake camp cap car card case cat chain chair
child city class clock cloud club coast coat coffee cold color corn court cow cream cup dance dark day deep
desk dog door dream dress drink dry dust ear earth east edge egg eye face fall farm fast field film fire fish
flag flat floor flower food foot forest frame friend fruit game garden gas gate gift girl glass gold grass
gray green ground group hair hall hand hat head heart heat hill home horse hot hour house ice iron island job
key king lake land law leaf leg letter light line list long low map market meat metal milk mind money month
moon morning mouth music name net night north nose note ocean office oil orange page paint paper park path
pen piano picture plane plant plate point pool port queen radio rain red rice ring river road rock roof room
root rose round salt sand school sea seat seed shape sheep ship shop sign silver skin sky sleep slow small
snow soft soil song sound south space spring square stage star station steel step stone store storm story
street sugar summer sun table tall tea team tool tower town track train tree truck valley village voice wall
warm water wave week west wheel white wide wild wind window wine wing winter wood word world yard year yellow
"""
WORDS = _VOCABULARY.split()

_random = random.SystemRandom()


def random_words(count: int) -> list[str]:
    return _random.choices(WORDS, k=count)


def random_text(words: int) -> str:
    return " ".join(random_words(words))


def unrelated_texts(words: int) -> tuple[str, str]:
    """Two texts with no word in common."""
    drawn = _random.sample(WORDS, 2 * words)
    return " ".join(drawn[:words]), " ".join(drawn[words:])
