"""The formats in which models write reasoning and calls. A new one is a file here, and a line below."""

from partywall.text.formats.deepseek import DEEPSEEK_V3, DEEPSEEK_V3_1
from partywall.text.formats.dsml import DSML
from partywall.text.formats.gemma4 import GEMMA_4
from partywall.text.formats.glm import GLM
from partywall.text.formats.granite import GRANITE
from partywall.text.formats.harmony import HARMONY
from partywall.text.formats.hermes import HERMES
from partywall.text.formats.inkling import INKLING
from partywall.text.formats.kimi_k2 import KIMI_K2
from partywall.text.formats.kimi_k3 import KIMI_K3
from partywall.text.formats.llama3 import LLAMA_3
from partywall.text.formats.mistral import MISTRAL, MISTRAL_JSON
from partywall.text.formats.muse import MUSE
from partywall.text.formats.pythonic import LFM_2, LLAMA_4, OLMO_3
from partywall.text.formats.qwen_xml import QWEN_XML
from partywall.text.replies.format import ReplyFormat

PLAIN = ReplyFormat()

# By the names that a config uses. The first that fits a template is taken, so the loosest come last.
FORMATS = {
    "deepseek_v3": DEEPSEEK_V3,
    "deepseek_v3_1": DEEPSEEK_V3_1,
    "dsml": DSML,
    "gemma4": GEMMA_4,
    "glm": GLM,
    "granite": GRANITE,
    "harmony": HARMONY,
    "inkling": INKLING,
    "kimi_k2": KIMI_K2,
    "kimi_k3": KIMI_K3,
    "lfm2": LFM_2,
    "mistral": MISTRAL,
    "mistral_json": MISTRAL_JSON,
    "muse": MUSE,
    "olmo3": OLMO_3,
    "qwen_xml": QWEN_XML,
    "hermes": HERMES,
    "llama3": LLAMA_3,
    "llama4": LLAMA_4,
    "plain": PLAIN,
}


def name_of(form: ReplyFormat) -> str:
    return next(name for name, each in FORMATS.items() if each is form)
