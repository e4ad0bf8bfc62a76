from random import Random

QUERY = "Which bird nests by the harbour?"
DOCUMENTS = [
    "The tax form is due in April, unless you ask for more time.",
    "Stir the soup; add salt (a little!) and serve.",
    "Gulls and terns build their nests on the harbour wall.",
]

_WORDS = "red kite tax form oak elm ash pear lamp river stone winter bread music engine paper garden city"


def words(count, seed=0):
    """Each word is one token for the BERT models."""
    return " ".join(Random(seed).choices(_WORDS.split(), k=count))
